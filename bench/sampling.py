"""Times the fused sampler beside torch's sort, and what a JSON schema adds to each token."""

import statistics
import time
import timeit
from collections.abc import Callable
from functools import partial

import torch
import typer

from hicache import Engine, SamplingParams, system
from hicache.kernels.cpu.program import Program
from hicache.kernels.sampling import Draws
from hicache.sampler.cpu import CpuSampler
from hicache.sampler.draw import Draw, Filters
from hicache.sampler.packing import pack
from hicache.workers import Workers

_FILTERS = {"top-k 40, top-p 0.9": Filters(0.8, top_k=40, top_p=0.9), "top-p 0.9": Filters(0.8, top_p=0.9)}
_PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}, "biography": {"type": "string"}},
    "required": ["name", "age", "biography"],
    "additionalProperties": False,
}
_PEOPLE = {"type": "array", "items": _PERSON, "minItems": 20}


def sort_and_sample(logits: torch.Tensor, filters: Filters) -> torch.Tensor:
    values, tokens = (logits / filters.temperature).sort(descending=True)
    values[:, filters.top_k or logits.shape[1] :] = -torch.inf
    chances = values.softmax(1)
    chances[chances.cumsum(1) - chances > filters.top_p] = 0
    return tokens.gather(1, torch.multinomial(chances, 1))


def fused(logits: torch.Tensor, draws: list[Draw], helpers: Workers, threads: int) -> Callable[[], object]:
    if not logits.is_cuda:
        return partial(CpuSampler(Program(helpers, threads), threads, logits, len(draws)), draws)
    from hicache.kernels.cuda.sampling import sample

    return lambda: sample(logits, Draws(*(torch.from_numpy(one).cuda() for one in pack(draws, logits.shape[1]))))[
        0
    ].cpu()


def median_s(work: Callable[[], object]) -> float:
    time.sleep(0.2)  # lets the other side's threads stop spinning
    return statistics.median(timeit.repeat(work, number=1, repeat=8)[1:])


def compare_samplers(device: str) -> None:
    threads = system.allowed_cores()
    typer.echo("| vocabulary | batch | filters | fused | sort | ratio |\n| --- | --- | --- | --- | --- | --- |")
    with Workers(threads - 1, "sampler") as helpers:
        for vocab_size, rows in [(size, rows) for size in (49_152, 151_936) for rows in (1, 8, 64)]:
            logits = 3 * torch.randn(rows, vocab_size, device=device)
            for name, filters in _FILTERS.items():
                ours_s = median_s(fused(logits, [Draw(filters, row / rows) for row in range(rows)], helpers, threads))
                sort_s = median_s(lambda: sort_and_sample(logits, filters).cpu())  # noqa: B023
                times = f"{ours_s * 1e3:.2f} ms | {sort_s * 1e3:.1f} ms | {sort_s / ours_s:.0f}×"
                typer.echo(f"| {vocab_size:,} | {rows} | {name} | {times} |")


def time_schema(model: str, device: str) -> None:
    prompt = [{"role": "user", "content": "Make up a list of people, as JSON."}]
    with Engine(model, device=device, storage="none", speculation="off") as engine:

        def each_token_s(schema: dict[str, object] | None, choices: int) -> float:
            params = SamplingParams(max_tokens=64, min_tokens=64, json_schema=schema, n=choices, seed=0)
            times_s = [time.perf_counter() for _ in engine.stream(prompt, params)]
            return (times_s[-1] - times_s[choices]) / 63

        for choices in (1, 8):
            pairs = [(each_token_s(None, choices), each_token_s(_PEOPLE, choices)) for _ in range(5)]
            plain_s, schema_s = map(statistics.median, zip(*pairs, strict=True))
            typer.echo(
                f"batch {choices}: {plain_s * 1e3:.2f} ms a step, {schema_s / plain_s - 1:+.1%} with a JSON schema"
            )


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    compare_samplers(device)
    time_schema(model, device)


if __name__ == "__main__":
    typer.run(main)
