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
    peak = logits.max()

    def chances(values: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            return np.exp((values - peak).astype(np.float64) / draw.temperature)

    least = _kth_largest(logits, draw.top_k) if draw.top_k else -np.inf
    if draw.top_p < 1:
        descending = np.sort(logits[logits >= least])[::-1]
        cumulative = chances(descending).cumsum()
        least = descending[cumulative.searchsorted(draw.top_p * cumulative[-1])]
    return chances(logits) * (logits >= least)


def _kth_largest(values: np.ndarray, k: int) -> float:
    place = max(len(values) - k, 0)
    return float(np.partition(values, place)[place])
