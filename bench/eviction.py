"""Compares eviction policies on made-up agent and RAG traffic."""

import heapq
import itertools
import random
from collections.abc import Callable, Iterator

import typer

from hicache.bench.planning import Traffic, predict
from hicache.bench.simulation import TierBlocks

Blocks = list[int]
Timed = Iterator[tuple[float, Blocks]]

_REQUESTS = 6000
_PERCENTS = (1, 2, 5, 10, 20)
_ids = itertools.count()


def fresh(count: float) -> Blocks:
    return list(itertools.islice(_ids, max(round(count), 1)))


def agents(generator: random.Random, pause: Callable[[], float]) -> Timed:
    """Sessions that grow by a tool's result at each step, and are sometimes compacted or forked."""
    prompts, start = [fresh(generator.randint(4, 20)) for _ in range(6)], 0.0
    for _ in range(_REQUESTS // 15):
        now = start = start + generator.expovariate(1 / 15)
        context = (prompt := generator.choice(prompts)) + fresh(generator.lognormvariate(1, 0.8))
        for _ in range(round(generator.lognormvariate(2.3, 0.9))):
            yield now, context
            now += pause()
            if generator.random() < 0.05:
                yield now, context + fresh(3)
            context = (context if len(context) < 120 else prompt + fresh(6)) + fresh(generator.lognormvariate(0.5, 0.9))


def rag(generator: random.Random, skew: float, documents_each: int, drift_every: int = _REQUESTS) -> Timed:
    sizes = [max(round(generator.lognormvariate(2, 0.6)), 1) for _ in range(1500)]
    order, weights = list(range(len(sizes))), [rank**-skew for rank in range(1, len(sizes) + 1)]
    prefixes: dict[tuple[int, ...], Blocks] = {(): fresh(1)}
    for now in range(_REQUESTS):
        if now % drift_every == 0:
            generator.shuffle(order)
        chosen = tuple(generator.choices(order, weights, k=documents_each))
        for end in range(1, documents_each + 1):
            if chosen[:end] not in prefixes:
                prefixes[chosen[:end]] = prefixes[chosen[: end - 1]] + fresh(sizes[chosen[end - 1]])
        yield now, prefixes[chosen] + fresh(1)


def bursts(generator: random.Random) -> Timed:
    """A few questions on one document and then never again, which suits LRU."""
    for start in range(0, _REQUESTS, 4):
        document, now = fresh(generator.lognormvariate(3, 0.7)), float(start)
        for _ in range(generator.randint(1, 7)):
            yield (now := now + generator.expovariate(1 / 20)), document + fresh(1)


def in_order(*parts: Timed) -> list[Blocks]:
    return [blocks for _, blocks in heapq.merge(*map(sorted, parts))]


def workloads(seed: int) -> dict[str, list[Blocks]]:
    generator = random.Random(seed)

    def any_tool() -> float:
        return generator.lognormvariate(2.5, 1.3)

    return {
        "agents": in_order(agents(generator, any_tool)),
        "agents, steady steps": in_order(agents(generator, lambda: generator.uniform(40, 60))),
        "RAG": in_order(rag(generator, 0.9, 1)),
        "RAG, three documents": in_order(rag(generator, 1.1, 3)),
        "RAG, changing favourites": in_order(rag(generator, 1.0, 1, drift_every=600)),
        "bursts on one document": in_order(bursts(generator)),
        "agents and RAG": in_order(agents(generator, any_tool), rag(generator, 0.9, 1)),
        "RAG, then bursts": in_order(rag(generator, 0.9, 1)) + in_order(bursts(generator)),
    }


def main(seed: int = 1) -> None:
    """Prints hit rates in percent, as lru → auto, by capacity as a share of the unique blocks."""
    typer.echo(f"| traffic | {' | '.join(f'{percent}%' for percent in _PERCENTS)} |")
    typer.echo("| --- " * (len(_PERCENTS) + 1) + "|")
    for name, prompts in workloads(seed).items():
        traffic, cells = Traffic(block_tokens=1, duration_ms=0), []
        for blocks in prompts:
            traffic.add(blocks, [], len(blocks), len(blocks))
        for percent in _PERCENTS:
            sizes = TierBlocks(traffic.unique_blocks * percent // 100)
            cells.append(" → ".join(f"{100 * predict(traffic, sizes, one).hit_rate:.1f}" for one in ("lru", "auto")))
        typer.echo(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    typer.run(main)
