"""Sampling from logits in RAM, a row at a time, so that no row depends on another."""

import numpy as np

from hicache.sampler.draw import Draw, Sample


def sample(logits: np.ndarray, draw: Draw) -> Sample | None:
    """None if the logits are not numbers."""
    best = int(logits.argmax())
    if not np.isfinite(logits[best]):
        return None
    token = best
    if draw.temperature:
        cumulative = weights(logits, draw).cumsum()
        token = int(cumulative.searchsorted(draw.uniform * cumulative[-1], side="right"))
    if draw.logprobs is None:
        return Sample(token)
    logprobs = logits - logits[best]
    logprobs -= np.log(np.exp(logprobs).sum())
    candidates = np.flatnonzero(logits >= _kth_largest(logits, max(draw.logprobs, 1)))
    top = candidates[np.argsort(-logits[candidates], kind="stable")[: draw.logprobs]]
    return Sample(token, float(logprobs[token]), tuple(zip(top.tolist(), logprobs[top].tolist(), strict=True)))


def weights(logits: np.ndarray, draw: Draw) -> np.ndarray:
    """Each token's chance, up to a factor. Tokens that tie with the last one kept are kept."""
    with np.errstate(over="ignore"):
        chances: np.ndarray = np.exp((logits - logits.max()).astype(np.float64) / draw.temperature)
    if draw.top_k:
        chances[logits < _kth_largest(logits, draw.top_k)] = 0
    if draw.top_p < 1:
        descending = np.sort(chances[chances > 0])[::-1]
        cumulative = descending.cumsum()
        chances[chances < descending[cumulative.searchsorted(draw.top_p * cumulative[-1])]] = 0
    return chances


def _kth_largest(values: np.ndarray, k: int) -> float:
    place = max(len(values) - k, 0)
    return float(np.partition(values, place)[place])
