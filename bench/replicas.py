"""Times a prompt on one replica, cold, and then on another that finds it in the store that they share."""

import random
import statistics
import time
from contextlib import ExitStack
from typing import Annotated

import typer

from hicache.bench.client import Client, exactly
from hicache.bench.servers import HICACHE_SERVE, running

_SETTLE_S = 2.0  # for the first replica's writes


def main(
    storage: Annotated[str, typer.Argument(help="The URL of a running store.")],
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    router: str = "vllm-router",
    tokens: int = 4096,
    repeats: int = 3,
) -> None:
    with ExitStack() as servers:
        command = [*HICACHE_SERVE, model, "--storage", storage, "--device-cache-size", "2GB"]
        replicas = [servers.enter_context(running(command)).url for _ in range(2)]
        routing = [router, "--policy", "round_robin", "--host", "127.0.0.1", "--worker-urls", *replicas]
        client, pairs = Client(servers.enter_context(running(routing)).url, model), []
        for _ in range(repeats):
            body = {"prompt": random.choices(range(100, 30_000), k=tokens), "logprobs": 1} | exactly(8)
            cold = client.send(body)
            time.sleep(_SETTLE_S)
            hit = client.send(body)
            assert hit.logprobs == cold.logprobs != [] and hit.cached_tokens_by_tier["storage"], hit
            pairs.append((cold.first_token_s, hit.first_token_s))
            typer.echo(f"cold {cold.first_token_s:.2f} s, hit {hit.first_token_s:.3f} s, {hit.cached_tokens_by_tier}")
    cold_s, hit_s = map(statistics.median, zip(*pairs, strict=True))
    typer.echo(f"medians: cold {cold_s:.2f} s, on the other replica {hit_s:.3f} s, {cold_s / hit_s:.0f}× sooner")


if __name__ == "__main__":
    typer.run(main)
