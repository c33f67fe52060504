"""Predicts hit rates from a trace or a request log."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from hicache.bench.simulation import Simulation, TierBlocks
from hicache.bench.traces import LoggedRequest, TracedRequest, as_text, block_tokens_of
from hicache.errors import ConfigError
from hicache.tiers.placement import WritePolicy

TIERS = ("device", "host", "storage")
CHARACTERS_PER_TOKEN = 4  # for a request log, with no tokenizer to say better

_DAY_MS = 86400e3


@dataclass(frozen=True)
class _Request:
    prompt: list[int]  # blocks
    reply: list[int]
    prompt_blocks: int  # also those that no later request can share
    prompt_tokens: int


class Traffic:
    """Requests as blocks, numbered so that equal numbers stand for equal prefixes."""

    def __init__(self, block_tokens: int, duration_ms: float) -> None:
        self.block_tokens = block_tokens
        self.duration_ms = duration_ms
        self.requests: list[_Request] = []
        self._numbers: dict[tuple[int, Hashable], int] = {}

    @staticmethod
    def of_trace(trace: list[TracedRequest], block_tokens: int | None) -> "Traffic":
        """With `block_tokens`, every block is taken to be that long, as `hicache bench` sends them."""
        own_tokens = block_tokens_of(trace)
        traffic = Traffic(block_tokens or own_tokens, trace[-1].timestamp - trace[0].timestamp)
        for request in trace:
            ids, tokens = request.hash_ids, len(request.hash_ids) * traffic.block_tokens
            if request.input_length and not block_tokens:
                tokens = request.input_length
            if request.reply_hash_ids:  # the first of them takes the place of the prompt's unfinished block
                ids = ids[: (request.input_length or tokens) // own_tokens]
            traffic.add(ids, request.reply_hash_ids or [], len(request.hash_ids), tokens)
        return traffic

    @staticmethod
    def of_log(
        log: list[LoggedRequest], page_size: int, tokenize: Callable[[dict[str, Any]], Sequence[int]] | None
    ) -> "Traffic":
        traffic = Traffic(page_size, log[-1].timestamp - log[0].timestamp)
        for request in log:
            units: Sequence[Hashable] = request.prompt or ""
            if not isinstance(units, list):
                units = tokenize(request.body) if tokenize else as_text(request.body)
            units_each = CHARACTERS_PER_TOKEN if isinstance(units, str) else 1
            size = page_size * units_each
            blocks = [hash((request.cache_salt, *units[at : at + size])) for at in range(0, len(units), size)]
            traffic.add(blocks, [], len(blocks), -(-len(units) // units_each))
        return traffic

    @property
    def unique_blocks(self) -> int:
        return len(self._numbers)

    @cached_property
    def prompt_blocks(self) -> int:
        return sum(request.prompt_blocks for request in self.requests)

    @cached_property
    def ideal_hit_rate(self) -> float:
        """Of a cache that never evicts."""
        hits = newest = 0
        for request in self.requests:
            hits += sum(block <= newest for block in request.prompt)
            newest = max([newest, *request.prompt[-1:], *request.reply[-1:]])
        return hits / self.prompt_blocks

    def add(self, prompt: Sequence[Hashable], reply: Sequence[Hashable], blocks: int, tokens: int) -> None:
        numbers = [0]
        for block in (*prompt, *reply):
            numbers.append(self._numbers.setdefault((numbers[-1], block), len(self._numbers) + 1))
        self.requests.append(_Request(numbers[1 : len(prompt) + 1], numbers[len(prompt) + 1 :], blocks, tokens))


@dataclass(frozen=True)
class Prediction:
    hit_rate: float  # of prompt blocks
    hit_rate_by_tier: dict[str, float]
    prefill_saved_tokens: int
    written_blocks_per_day: float | None  # None if the trace has no times


def predict(
    traffic: Traffic,
    sizes: TierBlocks,
    eviction_policy: str,
    write_policy: WritePolicy = "write_through",
    track: Callable[[list[_Request]], Iterable[_Request]] = iter,
) -> Prediction:
    if sizes.device < 1:
        raise ConfigError(f"a cache must hold at least one block of {traffic.block_tokens} tokens")
    simulation, blocks, saved_tokens = Simulation(sizes, eviction_policy, write_policy), Counter[str](), 0
    for request in track(traffic.requests):
        hits = simulation.run(request.prompt, request.reply)
        blocks.update(vars(hits))
        saved_tokens += min(hits.total * traffic.block_tokens, request.prompt_tokens)
    return Prediction(
        blocks.total() / traffic.prompt_blocks,
        {tier: blocks[tier] / traffic.prompt_blocks for tier in TIERS},
        saved_tokens,
        simulation.written_blocks * _DAY_MS / traffic.duration_ms if traffic.duration_ms else None,
    )
