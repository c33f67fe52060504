"""Times replies with speculation and without, and the gaps in a stream while a long prompt is prefilled."""

import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import Annotated

import typer
from prose import read_passages

from hicache import Engine, SamplingParams
from hicache.bench.client import Body, Client
from hicache.bench.servers import HICACHE_SERVE, running
from hicache.bench.workloads import QUESTIONS, Passages, ask

_REPLY = {"max_tokens": 128, "temperature": 0}
_TOPICS = ["a lighthouse", "a lost key", "the first snow", "a market", "an old map", "a night train"]


def user(text: str, **fields: object) -> Body:
    return {"messages": [{"role": "user", "content": text}], **_REPLY, **fields}


def workloads(passages: Passages) -> dict[str, list[Body]]:
    questions = [{"messages": ask(passages.take(512), question), **_REPLY} for question in QUESTIONS[:6]]
    return {
        "quoting the context": [
            user(f"Text:\n{' '.join(passages.take(200).split())}\n\nRepeat the text above, word for word.")
            for _ in range(6)
        ],
        "questions on a passage": questions,
        "the same questions again": questions,
        "stories, sampled": [user(f"Write a story about {topic}.", temperature=1, seed=0) for topic in _TOPICS],
    }


def longest_gap_s(model: str, passages: Passages) -> float:
    with Engine(model, storage="none", speculation="off") as engine, ThreadPoolExecutor() as other:
        stream = engine.stream("Once upon a time", SamplingParams(ignore_eos=True))
        next(stream)
        prefill, times_s = other.submit(engine.warm, passages.take(4096)), [time.perf_counter()]
        while not prefill.done():
            next(stream)
            times_s.append(time.perf_counter())
        return max(after - before for before, after in pairwise(times_s))


def main(
    text: Annotated[Path, typer.Option(help="UTF-8 prose of at least 20,000 tokens.")],
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
) -> None:
    passages, command = read_passages(text, model), [*HICACHE_SERVE, model, "--storage", "none", "--speculation"]
    typer.echo("| workload | each token, off | each token, auto | ratio |\n| --- | --- | --- | --- |")
    with running([*command, "off"]) as off, running([*command, "auto"]) as auto:
        for name, bodies in workloads(passages).items():
            pairs = [[Client(server.url, model).send(body) for server in (off, auto)] for body in bodies]
            if any(plain.text != drafted.text for plain, drafted in pairs):
                raise SystemExit(f"speculation changed a reply in: {name}")
            tokens = sum(plain.completion_tokens - 1 for plain, _ in pairs)
            off_s, auto_s = (
                sum(one.total_s - one.first_token_s for one in side) / tokens for side in zip(*pairs, strict=True)
            )
            typer.echo(f"| {name} | {off_s * 1e3:.1f} ms | {auto_s * 1e3:.1f} ms | {off_s / auto_s:.2f}× |")
    typer.echo(f"longest gap in a stream while a 4k prompt is prefilled: {longest_gap_s(model, passages):.2f} s")


if __name__ == "__main__":
    typer.run(main)
