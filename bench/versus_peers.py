"""Runs the same workloads against hicache, llama-server and Transformers, one after the other, and prints the ratios.

docs/performance.md says how to build the peer.
"""

import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Annotated

import psutil
import typer
from floors import Floors, Machine
from prose import read_passages
from ratio_plot import ratio_plot
from transformers import AutoConfig
from transformers_peer import TransformersPeer

from hicache.bench import workloads
from hicache.bench.client import Client, Reply
from hicache.bench.servers import HICACHE_SERVE, running
from hicache.bench.workloads import QUESTIONS, Passages, ask

_NAME = "benchmark"
_SLOT_TOKENS = 8192
_QUESTION_TOKENS = 16  # those that differ from the last question's


@contextmanager
def serving(command: list[str]) -> Iterator[Client]:
    with running(command) as server:
        yield Client(server.url, _NAME)
        resident_bytes = psutil.Process(server.process.pid).memory_info().rss
        typer.echo(f"  ready in {server.ready_after_s:.1f} s; resident: {resident_bytes / 1e9:.2f} GB", err=True)


def measure(start: Callable[[], AbstractContextManager[Client]], passages: Passages) -> dict[str, float]:
    """Seconds for each workload."""
    times: dict[str, float] = {}

    def note(name: str, seconds: float) -> None:
        times[name] = seconds
        typer.echo(f"  {name}: {_duration(seconds)}", err=True)

    def first_token(replies: list[Reply]) -> float:
        return statistics.median(reply.first_token_s for reply in replies)

    def each_token(replies: list[Reply]) -> float:
        return statistics.median(reply.each_token_s for reply in replies)

    with start() as client:
        client.chat(ask(passages.take(256), QUESTIONS[0]), 16)  # warm-up
        cold = [client.chat(ask(passages.take(484), QUESTIONS[0]), 1) for _ in range(5)]
        note("cold first token, 512-token prompt", first_token(cold))
        note("each token, short context", each_token([client.chat(ask("Be thorough.", q), 64) for q in QUESTIONS[:5]]))

        documents = [passages.take(4068) for _ in range(3)]
        note("cold first token, 4k prompt", first_token([client.chat(ask(d, QUESTIONS[0]), 1) for d in documents]))
        document = documents[-1]
        cached = [client.chat(ask(document, question), 64) for question in QUESTIONS[1:4]]
        note("first token, new question on a cached 4k prompt", first_token(cached))
        note("each token, 4k context", each_token(cached))
        prompts = [ask(document, question) for question in QUESTIONS[4:12]]
        note("8 clients on one cached 4k prefix", _timed(lambda: workloads.concurrently(client, prompts, 8, 64)))

        sources = [passages.take(2048) for _ in range(6)]
        note("RAG", _timed(lambda: workloads.rag(client, sources, questions=4, clients=4, tokens=32)))
        contexts = [passages.take(1024) for _ in range(8)]
        note("chat", _timed(lambda: workloads.chat(client, contexts, turns=4, clients=4, tokens=32)))

    with start() as client:
        reply = client.chat(ask(document, QUESTIONS[0]), 1)
        note("first token on that 4k prompt after a restart", reply.first_token_s)
    return times


def floor_times(floors: Floors) -> list[float]:
    """In the order of `measure`. Prefill, the questions and decoding are added up, as if they never shared a step."""

    def answers_s(count: int, context: int, tokens: int, batch: int, shared: bool = False) -> float:
        question_s = floors.prefill_s(batch * _QUESTION_TOKENS, context)
        return count / batch * (question_s + (tokens - 1) * floors.decode_s(context, batch, shared))

    cached_s = floors.prefill_s(_QUESTION_TOKENS, 4096)
    return [
        *(floors.prefill_s(512), floors.decode_s(64), floors.prefill_s(4096), cached_s, floors.decode_s(4096)),
        answers_s(8, 4096, 64, batch=8, shared=True),
        6 * floors.prefill_s(2048) + answers_s(24, 2048, 32, batch=4),
        8 * floors.prefill_s(1024) + answers_s(32, 1024, 32, batch=4),
        cached_s,  # with a disk that takes no time
    ]


def main(
    text: Annotated[Path, typer.Option(help="UTF-8 prose of at least 50,000 tokens.")],
    llama_server: Annotated[Path | None, typer.Option(help="A native build. Without it, hicache runs alone.")] = None,
    gguf: Annotated[Path | None, typer.Option(help="The same model, converted for llama.cpp.")] = None,
    plot: Annotated[Path | None, typer.Option(help="An SVG file for the ratios.")] = None,
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    device_cache_size: str = "512MB",
) -> None:
    if bool(llama_server) != bool(gguf):
        raise typer.BadParameter("give --llama-server and --gguf together")

    def run(label: str, start: Callable[[], AbstractContextManager[Client]]) -> dict[str, float]:
        typer.echo(label, err=True)
        return measure(start, read_passages(text, model))

    machine = Machine.measure()
    typer.echo(f"{machine.flops / 1e9:.0f} GFLOP/s, {machine.bytes_per_s / 1e9:.0f} GB/s", err=True)
    with tempfile.TemporaryDirectory(dir=".", prefix=".bench-") as store:  # /tmp may be RAM
        flags = ["--served-model-name", _NAME, "--storage-dir", store, "--device-cache-size", device_cache_size]
        ours = run(
            "hicache", partial(serving, [*HICACHE_SERVE, model, "--device", "cpu", "--speculation", "off", *flags])
        )
    if not llama_server:
        return
    peer = [str(llama_server), "-m", str(gguf), "--alias", _NAME, "-fa", "on"]
    llama = {
        n: run(f"llama.cpp -np {n}", partial(serving, [*peer, "-np", str(n), "-c", str(n * _SLOT_TOKENS)]))
        for n in (1, 8)
    }
    transformers, ratios = run("Transformers", lambda: nullcontext(TransformersPeer(model))), {}
    typer.echo(
        "| workload | hicache | llama.cpp | ratio | Transformers | floor |\n| --- | --- | --- | --- | --- | --- |"
    )
    for (name, ours_s), floor_s in zip(
        ours.items(), floor_times(Floors(machine, AutoConfig.from_pretrained(model))), strict=True
    ):
        best_s, slots = min((times[name], slots) for slots, times in llama.items())
        ratios[name] = best_s / ours_s
        against = f"{_duration(best_s)} (`-np {slots}`) | {ratios[name]:.2f}×"
        typer.echo(
            f"| {name} | {_duration(ours_s)} | {against} | {_duration(transformers[name])} | {_duration(floor_s)} |"
        )
    if plot:
        plot.write_text(ratio_plot("How many times faster than llama.cpp at its best setting", ratios), "utf-8")


def _timed(workload: Callable[[], list[Reply]]) -> float:
    start_s = time.perf_counter()
    workload()
    return time.perf_counter() - start_s


def _duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.1f} ms"


if __name__ == "__main__":
    typer.run(main)
