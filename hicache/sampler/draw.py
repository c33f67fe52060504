"""One token's draw: all that the sampler needs, and what it gives back."""

import hashlib
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Draw:
    temperature: float  # 0 is greedy
    top_k: int  # 0 is no limit
    top_p: float
    uniform: float  # in [0, 1)
    logprobs: int | None


@dataclass(frozen=True, slots=True)
class Sample:
    """Logprobs are the model's own, before temperature and filters."""

    token: int
    logprob: float | None = None
    top_logprobs: tuple[tuple[int, float], ...] = ()  # most likely first


def keyed_uniform(seed: int, position: int, choice: int = 0) -> float:
    """A random number that neither the batch nor the cache can change."""
    digest = hashlib.blake2b(f"{seed} {choice} {position}".encode(), digest_size=8).digest()
    return (int.from_bytes(digest) >> 11) / (1 << 53)
