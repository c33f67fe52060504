"""Fused sampling. `hicache.kernels.sampling` describes the method and the arrays."""

import math

import numpy as np
from numba import njit

from hicache.kernels import sampling as columns
from hicache.kernels.cpu.pointers import Pointer, subroutine
from hicache.kernels.cpu.simd import LANES, exp2, lane_max, lane_sum, load, maximum, store, zeros
from hicache.kernels.sampling import BLOCK, NONE_ALLOWED, NOT_FINITE, RESULT_COLUMNS, SETTING_COLUMNS, WORD_COLUMNS

SCRATCH_ROWS = 4  # for each thread, each as long as the padded vocabulary

_NEVER = np.float32(-np.inf)
_ZERO = np.float32(0)
_LEAST_WEIGHT = np.float32(2**-99)  # `exp2` stops short of 0
_LOG2_E = np.float32(math.log2(math.e))
_INFINITY_BITS = 0x7F800000

# LLVM vectorises these sums. Their order depends on the count alone.
_summing = njit(fastmath={"reassoc", "nsz"}, no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False)


@_summing
def _mass(keys: Pointer, weights: Pointer, count: int, least: np.float32) -> np.float32:
    total = _ZERO
    for index in range(count):
        weight = weights[index]
        total += weight if keys[index] >= least else _ZERO
    return total


@_summing
def _mean(values: Pointer, weights: Pointer, count: int) -> np.float32:
    total = _ZERO
    for index in range(count):
        value, weight = values[index], weights[index]
        total += value * weight if weight else _ZERO
    return total / _mass(values, weights, count, _NEVER)


@subroutine
def _float_of_rank(rank: int) -> np.float32:
    """Floats in order: neighbouring ranks give neighbouring floats."""
    return np.int32(rank if rank >= 0 else rank ^ 0x7FFFFFFF).view(np.float32)


@subroutine
def _threshold(keys: Pointer, weights: Pointer, count: int, target: np.float32) -> np.float32:
    """The highest key at and above which the weights reach the target; -inf if they never do."""
    low, high = ~_INFINITY_BITS, _INFINITY_BITS
    while high - low > 1:
        middle = (low + high) >> 1
        if _mass(keys, weights, count, _float_of_rank(middle)) >= max(target, _LEAST_WEIGHT):
            low = middle
        else:
            high = middle
    return _float_of_rank(low)


@subroutine
def _kth_largest(keys: Pointer, spare: Pointer, count: int, k: np.float32) -> np.float32:
    for index in range(count):
        spare[index] = 1
    return _threshold(keys, spare, count, k)


@subroutine
def _drop_below(keys: Pointer, weights: Pointer, count: int, least: np.float32) -> None:
    for index in range(count):
        weight = weights[index]
        weights[index] = weight if keys[index] >= least else _ZERO


@subroutine
def _weigh(values: Pointer, weights: Pointer, count: int, peak: np.float32, scale: np.float32) -> np.float32:
    for index in range(0, count, LANES):
        store(weights + index, exp2((load(values + index) - peak) * scale))
    for index in range(count):
        weight = weights[index]
        weights[index] = weight if weight >= _LEAST_WEIGHT else _ZERO
    return _mass(values, weights, count, _NEVER)


@subroutine
def _find_maxima(values: Pointer, maxima: Pointer, blocks: int) -> np.float32:
    """Returns the highest of them, or NaN if any value is NaN."""
    peak, sums = _NEVER, zeros(1, LANES)
    for block in range(blocks):
        highest = total = load(values + block * BLOCK)
        for lane in range(LANES, BLOCK, LANES):
            more = load(values + (block * BLOCK + lane))
            highest, total = maximum(highest, more), total + more
        maxima[block], sums = lane_max(highest), sums + total
        peak = max(peak, maxima[block])
    return np.float32(np.nan) if math.isnan(lane_sum(sums)) else peak


@subroutine
def _stage(logits: Pointer, vocab_size: int, shift: np.float32, values: Pointer) -> None:
    for token in range(vocab_size):
        values[token] = logits[token] - shift
    for token in range(vocab_size, vocab_size + -vocab_size % BLOCK):
        values[token] = _NEVER


@subroutine
def _first_highest(values: Pointer, count: int) -> int:
    best, highest = 0, values[0]
    for index in range(count):
        if values[index] > highest:
            best, highest = index, values[index]
    return best


@subroutine
def _take_best(values: Pointer, maxima: Pointer, blocks: int, count: int, tokens: Pointer, scores: Pointer) -> None:
    """Removes them from the values."""
    for place in range(count):
        block = _first_highest(maxima, blocks)
        token = block * BLOCK + _first_highest(values + block * BLOCK, BLOCK)
        tokens[place], scores[place] = token if values[token] > _NEVER else NONE_ALLOWED, values[token]
        values[token] = _NEVER
        _find_maxima(values + block * BLOCK, maxima + block, 1)


@subroutine
def _edit(
    values: Pointer,
    blocks: int,
    words: Pointer,
    repetition: np.float32,
    tokens: Pointer,
    edits: Pointer,
    masks: Pointer,
) -> None:
    for edit in range(words[columns.FIRST_BIAS], words[columns.FIRST_PENALTY]):
        values[tokens[edit]] += edits[edit]
    for edit in range(words[columns.FIRST_PENALTY], words[columns.END_PENALTY]):
        value = values[tokens[edit]]
        values[tokens[edit]] = (value * repetition if value < 0 else value / repetition) - edits[edit]
    for block in range(blocks if words[columns.MASK] >= 0 else 0):
        allowed, own = masks[words[columns.MASK] * blocks + block], values + block * BLOCK
        for lane in range(BLOCK):
            value = own[lane]
            own[lane] = value if allowed >> lane & 1 else _NEVER


@subroutine
def _keep_blocks(values: Pointer, maxima: Pointer, blocks: int, floor: np.float32) -> int:
    """Move the blocks that reach the floor to the front, and their numbers into `maxima`. Returns their size."""
    kept = 0
    for block in range(blocks):
        if maxima[block] >= floor and maxima[block] > _NEVER:
            for lane in range(0, BLOCK, LANES):
                store(values + (kept * BLOCK + lane), load(values + (block * BLOCK + lane)))
            maxima[kept] = block
            kept += 1
    return kept * BLOCK


@subroutine
def _keep_nucleus(values: Pointer, weights: Pointer, count: int, target: np.float32) -> None:
    least = _threshold(values, weights, count, target)
    _drop_below(values, weights, count, least)
    # Of tokens that tie at the edge, keep only as many as are needed: the last, as a stable sort would.
    total = _mass(values, weights, count, least)
    above = _mass(values, weights, count, np.nextafter(least, -_NEVER))
    for index in range(count):
        if values[index] == least and total - weights[index] >= target and total - above > 1.5 * weights[index]:
            total -= weights[index]
            weights[index] = 0


@subroutine
def _pick(values: Pointer, weights: Pointer, count: int, uniform: np.float32) -> int:
    """The last token that has a weight and starts at or before the drawn point."""
    left = left_in_block = np.float64(uniform) * _mass(values, weights, count, _NEVER)
    start = chosen = 0
    for block_start in range(0, count, BLOCK):
        mass = _mass(values + block_start, weights + block_start, BLOCK, _NEVER)
        if mass > 0 and left >= 0:
            start, left_in_block = block_start, left
        left -= mass
    for index in range(start, start + BLOCK):
        if weights[index] > 0 and left_in_block >= 0:
            chosen = index
        left_in_block -= weights[index]
    return chosen


@subroutine
def _draw(
    values: Pointer, maxima: Pointer, weights: Pointer, spare: Pointer, blocks: int, peak: np.float32, settings: Pointer
) -> int:
    scale, top_k, top_p = settings[columns.SCALE], settings[columns.TOP_K], settings[columns.TOP_P]
    floor, total = _NEVER, _ZERO
    if top_k:
        floor = _kth_largest(maxima, spare, blocks, top_k)
    elif top_p < 1:
        total = _weigh(values, weights, blocks * BLOCK, peak, scale)
        _weigh(maxima, weights, blocks, peak, scale)
        floor = _threshold(maxima, weights, blocks, top_p * total)
    count = _keep_blocks(values, maxima, blocks, floor)
    _weigh(values, weights, count, peak, scale)
    if top_k:
        _drop_below(values, weights, count, _kth_largest(values, spare, count, top_k))
        total = _mass(values, weights, count, _NEVER)
    if top_p < 1:
        _keep_nucleus(values, weights, count, top_p * total)
    if settings[columns.MIN_P]:
        _drop_below(weights, weights, count, settings[columns.MIN_P])
    if settings[columns.TYPICAL_P] < 1:
        # A token's surprise differs from the entropy as its logit does from the mean logit.
        mean, target = (
            _mean(values, weights, count),
            settings[columns.TYPICAL_P] * _mass(values, weights, count, _NEVER),
        )
        for index in range(count):
            spare[index] = -abs(values[index] - mean)
        _drop_below(spare, weights, count, _threshold(spare, weights, count, target))
    block, lane = divmod(_pick(values, weights, count, settings[columns.UNIFORM]), BLOCK)
    return int(maxima[block]) * BLOCK + lane


def sample(
    first_thread: int,
    end_thread: int,
    rows: int,
    threads: int,
    logits: Pointer,
    stride: int,
    vocab_size: int,
    all_settings: Pointer,
    all_words: Pointer,
    edit_tokens: Pointer,
    edit_values: Pointer,
    masks: Pointer,
    scratch: Pointer,
    all_tokens: Pointer,
    all_logprobs: Pointer,
) -> None:
    """A task is every `threads`-th row, so that it can keep one piece of scratch."""
    blocks = -(-vocab_size // BLOCK)
    size = blocks * BLOCK
    for thread in range(first_thread, end_thread):
        values = scratch + thread * SCRATCH_ROWS * size
        maxima, weights, spare = values + size, values + 2 * size, values + 3 * size
        for row in range(thread, rows, threads):
            own = logits + row * stride
            settings, words = all_settings + row * SETTING_COLUMNS, all_words + row * WORD_COLUMNS
            tokens, logprobs = all_tokens + row * RESULT_COLUMNS, all_logprobs + row * RESULT_COLUMNS
            alternatives, ranks_edited = words[columns.ALTERNATIVES], words[columns.RANKS_EDITED]
            _stage(own, vocab_size, _ZERO, values)
            peak, normaliser = _find_maxima(values, maxima, blocks), _ZERO
            if not math.isfinite(peak):
                tokens[0] = NOT_FINITE
                continue
            if alternatives >= 0:
                normaliser = peak + np.log(_weigh(values, weights, size, peak, _LOG2_E))
            if alternatives > 0 and not ranks_edited:
                _take_best(values, maxima, blocks, alternatives, tokens + 1, logprobs + 1)
                for place in range(1, 1 + alternatives):
                    logprobs[place] -= normaliser
            if alternatives > 0:
                _stage(own, vocab_size, normaliser if ranks_edited else _ZERO, values)
            if alternatives > 0 or words[columns.FIRST_BIAS] < words[columns.END_PENALTY] or words[columns.MASK] >= 0:
                _edit(values, blocks, words, settings[columns.REPETITION], edit_tokens, edit_values, masks)
                peak = _find_maxima(values, maxima, blocks)

            if words[columns.GIVEN_TOKEN] >= 0:
                tokens[0] = words[columns.GIVEN_TOKEN]
            elif ranks_edited:
                _take_best(values, maxima, blocks, alternatives, tokens + 1, logprobs + 1)
                tokens[0] = tokens[1]
            elif settings[columns.SCALE] and math.isfinite(peak):
                tokens[0] = _draw(values, maxima, weights, spare, blocks, peak, settings)
            else:
                _take_best(values, maxima, blocks, 1, tokens, logprobs)
            logprobs[0] = own[max(tokens[0], 0)] - normaliser
