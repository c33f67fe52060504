"""Runs the same workloads against hicache and llama-server, one after the other, and prints the ratios.

docs/performance.md says how to build the peer.
"""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import psutil
import typer

from hicache.bench import workloads
from hicache.bench.client import Client, Reply
from hicache.bench.servers import HICACHE_SERVE, running
from hicache.bench.workloads import QUESTIONS, Passages, ask
from hicache.engine.tokenizer import Tokenizer
from hicache.loader.folder import TOKENIZER_FILES, find_folder

_NAME = "benchmark"
_SLOT_TOKENS = 8192
_FRONT_MATTER_TOKENS = 10_000


def measure(command: list[str], passages: Passages) -> dict[str, float]:
    """Seconds for each workload."""
    times: dict[str, float] = {}

    def note(name: str, seconds: float) -> None:
        times[name] = seconds
        typer.echo(f"  {name}: {_duration(seconds)}", err=True)

    def first_token(replies: list[Reply]) -> float:
        return statistics.median(reply.first_token_s for reply in replies)

    def each_token(replies: list[Reply]) -> float:
        return statistics.median(reply.each_token_s for reply in replies)

    with running(command) as server:
        client = Client(server.url, _NAME)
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
        typer.echo(f"  resident: {psutil.Process(server.process.pid).memory_info().rss / 1e9:.2f} GB", err=True)

    with running(command) as server:
        typer.echo(f"  ready after a restart in {server.ready_after_s:.1f} s", err=True)
        reply = Client(server.url, _NAME).chat(ask(document, QUESTIONS[0]), 1)
        note("first token on that 4k prompt after a restart", reply.first_token_s)
    return times


def main(
    text: Annotated[Path, typer.Option(help="UTF-8 prose of at least 50,000 tokens.")],
    llama_server: Annotated[Path | None, typer.Option(help="A native build. Without it, hicache runs alone.")] = None,
    gguf: Annotated[Path | None, typer.Option(help="The same model, converted for llama.cpp.")] = None,
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    device_cache_size: str = "512MB",
) -> None:
    if bool(llama_server) != bool(gguf):
        raise typer.BadParameter("give --llama-server and --gguf together")
    tokenizer = Tokenizer.load(find_folder(model, None, TOKENIZER_FILES))
    prose = text.read_text("utf-8-sig")
    tokens = tokenizer.encode(prose, len(prose))[_FRONT_MATTER_TOKENS:]

    def run(label: str, command: list[str]) -> dict[str, float]:
        typer.echo(label, err=True)
        return measure(command, Passages(tokens, tokenizer.decode))

    with tempfile.TemporaryDirectory(dir=".", prefix=".bench-") as store:  # /tmp may be RAM
        flags = ["--served-model-name", _NAME, "--storage-dir", store, "--device-cache-size", device_cache_size]
        ours = run("hicache", [*HICACHE_SERVE, model, "--device", "cpu", "--speculation", "off", *flags])
    if not llama_server:
        return
    peer = [str(llama_server), "-m", str(gguf), "--alias", _NAME, "-fa", "on"]
    peers = {n: run(f"llama.cpp -np {n}", [*peer, "-np", str(n), "-c", str(n * _SLOT_TOKENS)]) for n in (1, 8)}
    typer.echo("| workload | hicache | llama.cpp, best setting | ratio |\n| --- | --- | --- | --- |")
    for name, seconds in ours.items():
        best_s, slots = min((times[name], slots) for slots, times in peers.items())
        typer.echo(f"| {name} | {_duration(seconds)} | {_duration(best_s)} (`-np {slots}`) | {best_s / seconds:.2f}× |")


def _timed(workload: Callable[[], list[Reply]]) -> float:
    start_s = time.perf_counter()
    workload()
    return time.perf_counter() - start_s


def _duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.1f} ms"


if __name__ == "__main__":
    typer.run(main)
