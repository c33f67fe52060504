"""From draws to the sampling kernels' arrays, and from their results to samples."""

import math
from collections.abc import Sequence

import numpy as np

from hicache.kernels.sampling import BLOCK, NOT_FINITE, Draws
from hicache.layout import round_up
from hicache.sampler.draw import Draw, Sample

_LEAST_TEMPERATURE = 1e-30  # keeps the scale, and its inverse, within float32


def pack(draws: Sequence[Draw], vocab_size: int) -> Draws[np.ndarray]:
    settings, words = [], []
    masks: list[np.ndarray] = []
    tokens: list[np.ndarray | list[int]] = [[0]]  # no array is empty, so each has an address
    values: list[np.ndarray | list[float]] = [[0.0]]
    end = 1
    for draw in draws:
        filters, penalty, first_bias = draw.filters, draw.penalty, end
        temperature = min(max(filters.temperature, _LEAST_TEMPERATURE), 1 / _LEAST_TEMPERATURE)
        scale = math.log2(math.e) / temperature if filters.temperature else 0
        top_k, repetition = filters.top_k if filters.top_k < vocab_size else 0, penalty.repetition if penalty else 1
        settings.append((scale, top_k, filters.top_p, filters.min_p, filters.typical_p, draw.uniform, repetition))
        if draw.biases:
            tokens.append(list(draw.biases))
            values.append(list(draw.biases.values()))
        if penalty:
            tokens.append(penalty.tokens)
            values.append(penalty.deductions)
        first_penalty, mask = first_bias + len(draw.biases), -1
        end = first_penalty + (len(penalty.tokens) if penalty else 0)
        if draw.allowed or draw.banned:
            mask = len(masks)
            masks.append(_mask(draw, vocab_size))
        alternatives, given = (-1 if value is None else value for value in (draw.logprobs, draw.given_token))
        words.append((alternatives, given, draw.ranks_edited, first_bias, first_penalty, end, mask))
    return Draws(
        np.array(settings, np.float32),
        np.array(words, np.int64),
        np.concatenate(tokens, dtype=np.int64),
        np.concatenate(values, dtype=np.float32),
        np.concatenate(masks).view(np.int64) if masks else np.zeros(1, np.int64),
    )


def unpack(draws: Sequence[Draw], tokens: np.ndarray, logprobs: np.ndarray) -> list[Sample | None]:
    """None where the logits were not numbers."""
    samples: list[Sample | None] = []
    for row, (draw, token) in enumerate(zip(draws, tokens[: len(draws), 0].tolist(), strict=True)):
        if token == NOT_FINITE:
            samples.append(None)
        elif draw.logprobs is None:
            samples.append(Sample(token))
        else:
            logprob, *others = logprobs[row, : 1 + draw.logprobs].tolist()
            pairs = zip(tokens[row, 1 : 1 + draw.logprobs].tolist(), others, strict=True)
            samples.append(Sample(token, logprob, tuple(pair for pair in pairs if pair[0] >= 0)))
    return samples


def _mask(draw: Draw, vocab_size: int) -> np.ndarray:
    size_bytes = round_up(vocab_size, BLOCK) // 8
    allowed = bytearray((draw.allowed or b"\xff" * size_bytes)[:size_bytes].ljust(size_bytes, b"\0"))
    mask = np.frombuffer(allowed, np.uint8)
    for banned in draw.banned:
        tokens = banned if isinstance(banned, np.ndarray) else np.fromiter(banned, np.int64)
        np.bitwise_and.at(mask, tokens >> 3, ~(1 << (tokens & 7)).astype(np.uint8))
    return mask
