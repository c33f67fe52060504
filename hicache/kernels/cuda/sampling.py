"""Fused sampling, one program for each row. `hicache.kernels.sampling` describes the method and the arrays.

Threads hand values to each other through scratch memory, so each helper that writes there ends with a barrier.
"""

import torch
import triton
import triton.language as tl

from hicache.kernels import sampling as columns
from hicache.kernels.sampling import RESULT_COLUMNS, Draws
from hicache.layout import ceil_div

_BLOCK = tl.constexpr(columns.BLOCK)
_TILE_BLOCKS = tl.constexpr(64)
_TILE = tl.constexpr(_TILE_BLOCKS.value * columns.BLOCK)
_SEARCH_TILE = tl.constexpr(1024)
_SEARCH_BITS = tl.constexpr(4)  # of a threshold, found in each pass
_SEARCH_DIGITS = tl.constexpr(1 << _SEARCH_BITS.value)
_NEVER = tl.constexpr(float("-inf"))
_LEAST_WEIGHT = tl.constexpr(2.0**-99)
_LOG2_E = tl.constexpr(1.4426950408889634)


def sample(logits: torch.Tensor, draws: Draws[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    """Tokens and logprobs, each [rows, RESULT_COLUMNS]."""
    rows, vocab_size = logits.shape
    blocks = ceil_div(vocab_size, columns.BLOCK)
    values, kept, weights = logits.new_empty(3, rows, blocks * columns.BLOCK)
    maxima = logits.new_empty(rows, blocks)
    tokens, logprobs = draws.words.new_empty(rows, RESULT_COLUMNS), logits.new_empty(rows, RESULT_COLUMNS)
    _sample[(rows,)](
        *(logits, logits.stride(0), *draws, values, kept, weights, maxima, tokens, logprobs),
        VOCAB_SIZE=vocab_size,
        BLOCKS=blocks,
        ALL_BLOCKS=triton.next_power_of_2(blocks),
        num_warps=8,
    )
    return tokens, logprobs


@triton.jit
def _sample(
    logits: tl.tensor,
    stride: tl.tensor,
    settings: tl.tensor,
    words: tl.tensor,
    edit_tokens: tl.tensor,
    edit_values: tl.tensor,
    masks: tl.tensor,
    values: tl.tensor,
    kept: tl.tensor,
    weights: tl.tensor,
    maxima: tl.tensor,
    tokens: tl.tensor,
    logprobs: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    BLOCKS: tl.constexpr,
    ALL_BLOCKS: tl.constexpr,
) -> None:
    SIZE: tl.constexpr = BLOCKS * _BLOCK
    row = tl.program_id(0).to(tl.int64)
    logits += row * stride
    settings, words = settings + row * columns.SETTING_COLUMNS, words + row * columns.WORD_COLUMNS
    values, kept, weights, maxima = values + row * SIZE, kept + row * SIZE, weights + row * SIZE, maxima + row * BLOCKS
    tokens, logprobs = tokens + row * columns.RESULT_COLUMNS, logprobs + row * columns.RESULT_COLUMNS
    alternatives, ranks_edited = tl.load(words + columns.ALTERNATIVES), tl.load(words + columns.RANKS_EDITED) > 0
    mask = tl.load(words + columns.MASK)

    peak = _stage(logits, VOCAB_SIZE, 0.0, masks, -1, values, maxima, BLOCKS)
    if tl.abs(peak) == -_NEVER:
        tl.store(tokens, columns.NOT_FINITE)
        return
    normaliser = 0.0
    if alternatives >= 0:
        normaliser = peak + tl.log(_weigh(values, weights, SIZE, peak, _LOG2_E, _NEVER))
    if (alternatives > 0) & ~ranks_edited:
        _take_best(values, maxima, alternatives, normaliser, tokens + 1, logprobs + 1, BLOCKS, ALL_BLOCKS)
    if alternatives > 0:
        _stage(logits, VOCAB_SIZE, tl.where(ranks_edited, normaliser, 0.0), masks, -1, values, maxima, BLOCKS)
    if (tl.load(words + columns.FIRST_BIAS) < tl.load(words + columns.END_PENALTY)) | (mask >= 0):
        _edit(values, words, tl.load(settings + columns.REPETITION), edit_tokens, edit_values)
        peak = _stage(values, SIZE, 0.0, masks, mask, values, maxima, BLOCKS)

    token = tl.load(words + columns.GIVEN_TOKEN)
    if token < 0:
        if ranks_edited:
            _take_best(values, maxima, alternatives, 0.0, tokens + 1, logprobs + 1, BLOCKS, ALL_BLOCKS)
            token = tl.load(tokens + 1)
        elif (tl.load(settings + columns.SCALE) > 0) & (tl.abs(peak) < -_NEVER):
            token = _draw(values, kept, weights, maxima, peak, settings, BLOCKS, ALL_BLOCKS).to(tl.int64)
        else:
            _take_best(values, maxima, 1, 0.0, tokens, logprobs, BLOCKS, ALL_BLOCKS)
            token = tl.load(tokens)
    tl.store(tokens, token)
    tl.store(logprobs, tl.load(logits + tl.maximum(token, 0)) - normaliser)


@triton.jit
def _stage(
    source: tl.tensor,
    count: tl.tensor,
    shift: tl.tensor,
    masks: tl.tensor,
    mask: tl.tensor,
    values: tl.tensor,
    maxima: tl.tensor,
    BLOCKS: tl.constexpr,
) -> tl.tensor:
    """Copy a row, masked, and find its blocks' maxima. Returns the highest; NaN counts as infinity."""
    lanes, peaks = tl.arange(0, _BLOCK)[None, :], tl.full([_TILE_BLOCKS], _NEVER, tl.float32)
    for first in range(0, BLOCKS, _TILE_BLOCKS):
        blocks = first + tl.arange(0, _TILE_BLOCKS)
        at = blocks[:, None] * _BLOCK + lanes
        allowed = tl.load(masks + mask * BLOCKS + blocks, (blocks < BLOCKS) & (mask >= 0), -1)[:, None] >> lanes & 1
        tile = tl.where(allowed != 0, tl.load(source + at, at < count, _NEVER) - shift, _NEVER)
        tl.store(values + at, tile, at < BLOCKS * _BLOCK)
        highest = tl.max(tl.where(tile == tile, tile, -_NEVER), 1)
        tl.store(maxima + blocks, highest, blocks < BLOCKS)
        peaks = tl.maximum(peaks, highest)
    tl.debug_barrier()
    return tl.max(peaks)


@triton.jit
def _edit(values: tl.tensor, words: tl.tensor, repetition: tl.tensor, tokens: tl.tensor, edits: tl.tensor) -> None:
    for kind in tl.static_range(2):  # biases, then penalties
        end = tl.load(words + columns.FIRST_PENALTY + kind)
        for first in range(tl.load(words + columns.FIRST_BIAS + kind), end, _SEARCH_TILE):
            at = first + tl.arange(0, _SEARCH_TILE)
            targets, edit = values + tl.load(tokens + at, at < end, 0), tl.load(edits + at, at < end, 0.0)
            old = tl.load(targets, at < end, 0.0)
            penalised = tl.where(old < 0, old * repetition, old / repetition) - edit
            tl.store(targets, penalised if kind else old + edit, at < end)
        tl.debug_barrier()


@triton.jit
def _take_best(
    values: tl.tensor,
    maxima: tl.tensor,
    count: tl.tensor,
    shift: tl.tensor,
    tokens: tl.tensor,
    scores: tl.tensor,
    BLOCKS: tl.constexpr,
    ALL_BLOCKS: tl.constexpr,
) -> None:
    """Removes them from the values."""
    blocks, lanes = tl.arange(0, ALL_BLOCKS), tl.arange(0, _BLOCK)
    highest = tl.load(maxima + blocks, blocks < BLOCKS, _NEVER)
    for place in range(count):
        block = tl.argmax(highest, 0)
        own = tl.load(values + block * _BLOCK + lanes)
        score, lane = tl.max(own, 0, return_indices=True)
        highest = tl.where(blocks == block, tl.max(tl.where(lanes == lane, _NEVER, own)), highest)
        tl.debug_barrier()
        tl.store(values + block * _BLOCK + lane, _NEVER)
        tl.store(tokens + place, tl.where(score > _NEVER, block * _BLOCK + lane, columns.NONE_ALLOWED))
        tl.store(scores + place, score - shift)
        tl.debug_barrier()


@triton.jit
def _weigh(
    values: tl.tensor, weights: tl.tensor, count: tl.tensor, peak: tl.tensor, scale: tl.tensor, least: tl.tensor
) -> tl.tensor:
    """Values below `least` get no weight. Returns the total."""
    totals = tl.zeros([_TILE], tl.float32)
    for first in range(0, count, _TILE):
        at = first + tl.arange(0, _TILE)
        tile = tl.load(values + at, at < count, _NEVER)
        weight = tl.exp2((tile - peak) * scale)
        weight = tl.where((tile >= least) & (weight >= _LEAST_WEIGHT), weight, 0.0)
        tl.store(weights + at, weight, at < count)
        totals += weight
    tl.debug_barrier()
    return tl.sum(totals)


@triton.jit
def _float_of_rank(rank: tl.tensor) -> tl.tensor:
    """Floats in order, for ranks from 0 to 2^32. Those that would be NaN at the low end give -inf."""
    signed = (tl.maximum(rank, 0x7FFFFF) - 0x80000000).to(tl.int32)
    return tl.where(signed >= 0, signed, signed ^ 0x7FFFFFFF).to(tl.float32, bitcast=True)


@triton.jit
def _threshold(keys: tl.tensor, weights: tl.tensor, count: tl.tensor, target: tl.tensor) -> tl.tensor:
    """The highest key at and above which the weights (without any, the keys' count) reach the target; or -inf."""
    digits, rank = tl.arange(0, _SEARCH_DIGITS).to(tl.int64), tl.zeros([], tl.int64)
    for done in range(_SEARCH_BITS, 33, _SEARCH_BITS):
        leasts = _float_of_rank(rank + (digits << (32 - done)))[:, None]
        masses = tl.zeros([_SEARCH_DIGITS, _SEARCH_TILE], tl.float32)
        for first in range(0, count, _SEARCH_TILE):
            at = first + tl.arange(0, _SEARCH_TILE)[None, :]
            weight = 1.0 if weights is None else tl.load(weights + at, at < count, 0.0)
            masses += tl.where(tl.load(keys + at, at < count, _NEVER) >= leasts, weight, 0.0)
        reached = tl.sum(masses, 1) >= tl.maximum(target, _LEAST_WEIGHT)
        rank += tl.max(tl.where(reached, digits, 0)) << (32 - done)
    return _float_of_rank(rank)


@triton.jit
def _keep_blocks(
    values: tl.tensor,
    kept: tl.tensor,
    maxima: tl.tensor,
    floor: tl.tensor,
    BLOCKS: tl.constexpr,
    ALL_BLOCKS: tl.constexpr,
) -> tl.tensor:
    """Copy out the blocks that reach the floor, and put their numbers into `maxima`. Returns their size."""
    blocks, lanes = tl.arange(0, ALL_BLOCKS), tl.arange(0, _BLOCK)[None, :]
    highest = tl.load(maxima + blocks, blocks < BLOCKS, _NEVER)
    stays = ((highest >= floor) & (highest > _NEVER)).to(tl.int32)
    count = tl.sum(stays)
    tl.debug_barrier()
    tl.store(maxima + tl.cumsum(stays, 0) - 1, blocks.to(tl.float32), stays != 0)
    tl.debug_barrier()
    for first in range(0, count, _TILE_BLOCKS):
        places = first + tl.arange(0, _TILE_BLOCKS)[:, None]
        sources = tl.load(maxima + places, places < count, 0.0).to(tl.int32)
        tl.store(kept + places * _BLOCK + lanes, tl.load(values + sources * _BLOCK + lanes), places < count)
    tl.debug_barrier()
    return count * _BLOCK


@triton.jit
def _drop_below(keys: tl.tensor, weights: tl.tensor, count: tl.tensor, least: tl.tensor, ties: tl.tensor) -> tl.tensor:
    """Also drops that many of the first keys that equal `least`. Returns the weight that is left."""
    totals = tl.zeros([_TILE], tl.float32)
    for first in range(0, count, _TILE):
        at = first + tl.arange(0, _TILE)
        key = tl.load(keys + at, at < count, _NEVER)
        is_tie = (key == least).to(tl.float32)
        stays = (key > least) | ((key == least) & (tl.cumsum(is_tie, 0) > ties))
        weight = tl.where(stays, tl.load(weights + at, at < count, 0.0), 0.0)
        tl.store(weights + at, weight, at < count)
        totals += weight
        ties -= tl.sum(is_tie)
    tl.debug_barrier()
    return tl.sum(totals)


@triton.jit
def _keep_nucleus(values: tl.tensor, weights: tl.tensor, count: tl.tensor, target: tl.tensor) -> tl.tensor:
    least = _threshold(values, weights, count, target)
    # Of tokens that tie at the edge, keep only as many as are needed: the last, as a stable sort would.
    above, ties, edge = 0.0, 0.0, tl.full([], _LEAST_WEIGHT, tl.float32)
    for first in range(0, count, _TILE):
        at = first + tl.arange(0, _TILE)
        value, weight = tl.load(values + at, at < count, _NEVER), tl.load(weights + at, at < count, 0.0)
        above += tl.sum(tl.where(value > least, weight, 0.0))
        ties += tl.sum((value == least).to(tl.float32))
        edge = tl.maximum(edge, tl.max(tl.where(value == least, weight, 0.0)))
    return _drop_below(values, weights, count, least, ties - tl.maximum(tl.ceil((target - above) / edge), 1.0))


@triton.jit
def _keep_typical(
    values: tl.tensor, weights: tl.tensor, count: tl.tensor, total: tl.tensor, share: tl.tensor
) -> tl.tensor:
    """A token's surprise differs from the entropy as its logit does from the mean logit. Overwrites the values."""
    mean = 0.0
    for first in range(0, count, _TILE):
        at = first + tl.arange(0, _TILE)
        weight = tl.load(weights + at, at < count, 0.0)
        mean += tl.sum(tl.load(values + at, weight > 0, 0.0) * weight) / total
    for first in range(0, count, _TILE):
        at = first + tl.arange(0, _TILE)
        tl.store(values + at, -tl.abs(tl.load(values + at, at < count, 0.0) - mean), at < count)
    tl.debug_barrier()
    return _drop_below(values, weights, count, _threshold(values, weights, count, share * total), 0.0 * total)


@triton.jit
def _draw(
    values: tl.tensor,
    kept: tl.tensor,
    weights: tl.tensor,
    maxima: tl.tensor,
    peak: tl.tensor,
    settings: tl.tensor,
    BLOCKS: tl.constexpr,
    ALL_BLOCKS: tl.constexpr,
) -> tl.tensor:
    scale, top_k = tl.load(settings + columns.SCALE), tl.load(settings + columns.TOP_K)
    top_p, min_p = tl.load(settings + columns.TOP_P), tl.load(settings + columns.MIN_P)
    floor, least, whole = tl.full([], _NEVER, tl.float32), tl.full([], _NEVER, tl.float32), 0.0
    if top_k > 0:
        floor = _threshold(maxima, None, BLOCKS, top_k)
    elif top_p < 1:
        whole = _weigh(values, weights, BLOCKS * _BLOCK, peak, scale, _NEVER)
        _weigh(maxima, weights, BLOCKS, peak, scale, _NEVER)
        floor = _threshold(maxima, weights, BLOCKS, top_p * whole)
    count = _keep_blocks(values, kept, maxima, floor, BLOCKS, ALL_BLOCKS)
    if top_k > 0:
        least = _threshold(kept, None, count, top_k)
    total = _weigh(kept, weights, count, peak, scale, least)
    if top_p < 1:
        total = _keep_nucleus(kept, weights, count, top_p * tl.where(top_k > 0, total, whole))
    if min_p > 0:
        total = _drop_below(weights, weights, count, min_p, 0.0 * total)
    if tl.load(settings + columns.TYPICAL_P) < 1:
        total = _keep_typical(kept, weights, count, total, tl.load(settings + columns.TYPICAL_P))

    # The last token that has a weight and starts at or before the drawn point.
    left, chosen = tl.load(settings + columns.UNIFORM).to(tl.float64) * total, 0
    for first in range(0, count, _TILE):
        at = first + tl.arange(0, _TILE)
        weight = tl.load(weights + at, at < count, 0.0).to(tl.float64)
        chosen = tl.maximum(chosen, tl.max(tl.where((weight > 0) & (tl.cumsum(weight, 0) - weight <= left), at, 0)))
        left -= tl.sum(weight)
    return tl.load(maxima + chosen // _BLOCK).to(tl.int32) * _BLOCK + chosen % _BLOCK
