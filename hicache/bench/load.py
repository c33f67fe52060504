"""Sends a list of requests: from a fixed number of clients, or each at its own time."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

from hicache.bench.client import Body, Client, Reply, ServerError
from hicache.workers import Workers

MAX_CLIENTS = 512


@dataclass(frozen=True)
class Call:
    body: Body
    at_s: float = 0.0  # it is sent no sooner
    follows: int | None = None  # the place of the turn before, whose messages and reply go in front of its own


@dataclass(frozen=True)
class Outcome:
    body: Body  # as it was sent
    sent_s: float  # since the start
    reply: Reply | None
    error: str | None = None


def run(client: Client, calls: list[Call], clients: int, on_end: Callable[[], object] = lambda: None) -> list[Outcome]:
    """Calls start in order, so a turn only ever waits for one that is under way."""
    futures: list[Future[Outcome]] = []

    def make(call: Call) -> Outcome:
        body = call.body
        if call.follows is not None:
            before = futures[call.follows].result()
            answer = {"role": "assistant", "content": before.reply.text if before.reply else ""}
            body = body | {"messages": [*before.body["messages"], answer, *body["messages"]]}
        sent_s = time.perf_counter() - start_s
        try:
            return Outcome(body, sent_s, client.send(body))
        except ServerError as error:
            return Outcome(body, sent_s, None, str(error))
        finally:
            on_end()

    with Workers(min(clients, len(calls)), "hicache-bench") as workers:
        start_s = time.perf_counter()
        try:
            for call in calls:
                if (early_s := start_s + call.at_s - time.perf_counter()) > 0:
                    time.sleep(early_s)
                futures.append(workers.submit(partial(make, call)))
            return [future.result() for future in futures]
        finally:
            for future in futures:
                future.cancel()


def replies(outcomes: list[Outcome]) -> list[Reply]:
    """Raises if any request failed."""
    if error := next((outcome.error for outcome in outcomes if outcome.error), None):
        raise ServerError(error)
    return [outcome.reply for outcome in outcomes if outcome.reply]
