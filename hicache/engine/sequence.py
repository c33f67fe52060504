"""A request as the scheduler sees it: tokens, sampling settings, and someone to tell."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np

from hicache.errors import HicacheError
from hicache.radix.keys import Namespace
from hicache.sampler.draw import Draw, Filters, Sample, keyed_uniform
from hicache.sampler.rules import Rule
from hicache.tiers.cache import Caching
from hicache.tiers.restore import Hits

FinishReason = Literal["stop", "length"]

_LAST_RESORT = -1e35  # a bias rather than a ban, so that a grammar that has finished can still end


class Listener(Protocol):
    """Called on the engine's thread, so it must not block."""

    def on_sample(self, sample: Sample, hits: Hits, finish_reason: FinishReason | None) -> bool:
        """Returns whether the sequence should go on."""

    def on_error(self, error: HicacheError) -> None: ...


@dataclass(frozen=True)
class Sampling:
    """A request's settings, with every default filled in."""

    max_length: int  # prompt and reply together
    stop_tokens: frozenset[int] = frozenset()
    min_length: int = 0
    filters: Filters = Filters()
    biases: Mapping[int, float] = field(default_factory=dict)
    seed: int = 0
    choice: int = 0
    logprobs: int | None = None
    ranks_edited: bool = False

    def draw(self, position: int, rules: Iterable[Rule] = ()) -> Draw:
        uniform = keyed_uniform(self.seed, position, self.choice) if self.filters.temperature else 0.0
        draw = Draw(self.filters, uniform, self.logprobs, ranks_edited=self.ranks_edited, biases=dict(self.biases))
        if position < self.min_length:
            draw.biases |= dict.fromkeys(self.stop_tokens, _LAST_RESORT)
        for rule in rules:
            rule.shape(draw)
        return draw

    def finish_reason(self, token: int, length: int) -> FinishReason | None:
        return "stop" if token in self.stop_tokens else "length" if length >= self.max_length else None


@dataclass
class Readout:
    """What a request wants of its prompt's last positions. The cache holds only KV, so they are computed."""

    position: int  # the first that is still to be read
    end: int
    alternatives: int | None = None  # to report with the score of each next token; None sums the states instead
    samples: list[Sample] = field(default_factory=list)
    state_sum: np.ndarray = field(default_factory=lambda: np.zeros(1))

    def unread(self, start: int, end: int) -> range:
        return range(max(start, self.position), min(end, self.end))


@dataclass(eq=False)
class Sequence:
    tokens: list[int]  # the prompt, then what has been sampled
    sampling: Sampling
    namespace: Namespace
    listener: Listener
    caching: Caching = Caching.STORAGE
    adapter: int | None = None  # a slot
    rules: Iterable[Rule] = ()
    readout: Readout | None = None
    counts_as_request: bool = True  # further choices and beams do not
    has_replied: bool = False
    hits: Hits | None = None  # of the prompt, when it first ran

    @property
    def reusable_tokens(self) -> list[int]:
        """All but the last of them may come from the cache."""
        readout = self.readout
        return self.tokens[: readout.position + 1] if readout and readout.position < readout.end else self.tokens

    def append(self, sample: Sample) -> bool:
        """Returns whether the sequence goes on."""
        assert self.hits is not None
        self.tokens.append(sample.token)
        self.has_replied = True
        reason = self.sampling.finish_reason(sample.token, len(self.tokens))
        for rule in () if reason else self.rules:
            rule.advance(sample.token)
        return self.listener.on_sample(sample, self.hits, reason) and not reason

    def draws(self, position: int, draft: list[int]) -> list[Draw]:
        """For the token at `position`, and for the one after each token of a draft, should that be right."""
        draws = [self.sampling.draw(position, self.rules)]
        rules = [rule.fork() for rule in self.rules] if draft else []
        for next_position, token in enumerate(draft, position + 1):
            for rule in rules:
                rule.advance(token)
            draws.append(self.sampling.draw(next_position, rules))
        return draws
