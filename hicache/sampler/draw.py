"""One token's draw: all that the sampler needs, and what it gives back."""

import hashlib
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from hicache.kernels.sampling import NONE_ALLOWED

_FORCE = 1e9


@dataclass(frozen=True, slots=True)
class Filters:
    """They apply in this order, as in Transformers."""

    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is no limit
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0


@dataclass(frozen=True, slots=True)
class Penalty:
    repetition: float
    tokens: np.ndarray  # each once
    deductions: np.ndarray


@dataclass(slots=True)
class Draw:
    """Biases, the penalty and the masks change the logits, in that order, before the filters."""

    filters: Filters = Filters()
    uniform: float = 0.0  # in [0, 1)
    logprobs: int | None = None  # how many alternatives to report
    given_token: int | None = None  # only score it
    ranks_edited: bool = False  # for beam search: change the logprobs, and report the alternatives afterwards
    biases: dict[int, float] = field(default_factory=dict)
    penalty: Penalty | None = None
    banned: list[Collection[int]] = field(default_factory=list)
    allowed: bytes | None = None  # a bit for each token

    def force(self, token: int) -> None:
        """A mask still wins, and so does a later call."""
        self.biases = {other: bias for other, bias in self.biases.items() if bias != _FORCE} | {token: _FORCE}


@dataclass(frozen=True, slots=True)
class Sample:
    """Logprobs are the model's own, before biases, penalties, temperature and filters."""

    token: int
    logprob: float | None = None
    top_logprobs: tuple[tuple[int, float], ...] = ()  # most likely first

    @property
    def is_dead_end(self) -> bool:
        """Whether the masks left no token."""
        return self.token == NONE_ALLOWED


def keyed_uniform(seed: int, position: int, choice: int = 0) -> float:
    """A random float32 that neither the batch nor the cache can change."""
    digest = hashlib.blake2b(f"{seed} {choice} {position}".encode(), digest_size=3).digest()
    return int.from_bytes(digest) / (1 << 24)
