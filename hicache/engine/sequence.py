"""A request as the scheduler sees it: tokens, sampling settings, and someone to tell."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol

from hicache.errors import HicacheError
from hicache.radix.keys import Namespace
from hicache.sampler.draw import Draw, Sample, keyed_uniform
from hicache.tiers.cache import Caching
from hicache.tiers.restore import Hits

FinishReason = Literal["stop", "length"]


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
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0
    logprobs: int | None = None

    def draw(self, position: int) -> Draw:
        uniform = keyed_uniform(self.seed, position) if self.temperature else 0.0
        return Draw(self.temperature, self.top_k, self.top_p, uniform, self.logprobs)


@dataclass(eq=False)
class Sequence:
    tokens: list[int]  # the prompt, then what has been sampled
    sampling: Sampling
    namespace: Namespace
    listener: Listener
    caching: Caching = Caching.STORAGE
    on_cancel: Callable[[], None] = lambda: None
    has_replied: bool = False
    hits: Hits | None = None  # of the prompt, when it first ran

    def append(self, sample: Sample) -> bool:
        """Returns whether the sequence goes on."""
        assert self.hits is not None
        self.tokens.append(sample.token)
        self.has_replied = True
        reason: FinishReason | None = None
        if sample.token in self.sampling.stop_tokens:
            reason = "stop"
        elif len(self.tokens) >= self.sampling.max_length:
            reason = "length"
        return self.listener.on_sample(sample, self.hits, reason) and not reason
