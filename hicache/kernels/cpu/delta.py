"""Linear attention by the gated delta rule. `kernels/states.py` has the layout.

The state advances a token at a time and is kept in float32, so its bits do not depend on where a span ends. A tile
of it stays in L1 for a whole span.
"""

import math
from typing import Any

import numpy as np

from hicache.kernels.cpu.pointers import Pointer, inlined, prefetch, stack_floats, subroutine
from hicache.kernels.cpu.rowwise import normalise, sum_of_squares, times_sigmoid
from hicache.kernels.cpu.simd import LANES, Floats, fma, lane_sum, load, load_tile, store, zeros
from hicache.kernels.interface import L2_EPSILON, MAX_KEY_DIM
from hicache.kernels.states import (
    END_PIECE,
    END_ROW,
    FIRST_PIECE,
    FIRST_ROW,
    HEADER_WORDS,
    PIECE_WORDS,
    SOURCE_TABLE,
    TARGET_TABLE,
)
from hicache.layout import LINE_FLOATS

_TILE_FLOATS = MAX_KEY_DIM * LINE_FLOATS


@inlined
def _line(pool: Pointer, page_floats: int, page_lines: int, table: Pointer, line: int) -> Pointer:
    return pool + (table[line // page_lines] * page_floats + line % page_lines * LINE_FLOATS)


@inlined
def _input(
    x: Pointer, stride: int, row: int, channel: int, header: Pointer, history: tuple[Any, ...], taps: int
) -> Floats:
    """The convolution's input at a row that may lie before its span."""
    if row >= header[FIRST_ROW]:
        return load(x + (row * stride + channel))
    if not header[SOURCE_TABLE]:
        return zeros(1, LANES)
    pool, page_floats, page_lines, words, first_line = history
    line = first_line + (channel // LINE_FLOATS + 1) * (taps - 1) + row - header[FIRST_ROW]
    return load(_line(pool, page_floats, page_lines, words + header[SOURCE_TABLE], line) + channel % LINE_FLOATS)


def convolve(
    first_row: int,
    end_row: int,
    _rows: int,
    x: Pointer,
    stride: int,
    row_spans: Pointer,
    words: Pointer,
    pool: Pointer,
    page_floats: int,
    page_lines: int,
    first_line: int,
    key_heads: int,
    key_dim: int,
    value_heads: int,
    value_dim: int,
    taps: int,
    weights: Pointer,
    decay_rates: Pointer,
    step_biases: Pointer,
    out: Pointer,
    out_stride: int,
) -> None:
    """Writes queries and keys of length 1, values, and then for each value head its strength and its decay."""
    channels = 2 * key_heads * key_dim + value_heads * value_dim
    history = (pool, page_floats, page_lines, words, first_line)
    for row in range(first_row, end_row):
        header, target = words + row_spans[row] * HEADER_WORDS, out + row * out_stride
        for channel in range(0, channels, LANES):
            total = zeros(1, LANES)
            for tap in range(taps):
                values = _input(x, stride, row + 1 - taps + tap, channel, header, history, taps)
                total = fma(values, load(weights + (tap * channels + channel)), total)
            store(target + channel, times_sigmoid(total, total))
        for head in range(2 * key_heads):
            own = target + head * key_dim
            scale = 1 / math.sqrt((sum_of_squares(own, key_dim) + L2_EPSILON) * (key_dim if head < key_heads else 1))
            for k in range(0, key_dim, LANES):
                store(own + k, load(own + k) * scale)
        gates = x + (row * stride + channels + value_heads * value_dim)
        for head in range(value_heads):
            step = gates[value_heads + head] + step_biases[head]
            softplus = max(step, np.float32(0)) + math.log1p(math.exp(-abs(step)))
            target[channels + head] = 1 / (1 + math.exp(-gates[head]))
            target[channels + value_heads + head] = math.exp(-min(decay_rates[head] * softplus, np.float32(60)))


def save_history(
    first_span: int,
    end_span: int,
    _spans: int,
    x: Pointer,
    stride: int,
    words: Pointer,
    pool: Pointer,
    page_floats: int,
    page_lines: int,
    first_line: int,
    channels: int,
    taps: int,
) -> None:
    history = (pool, page_floats, page_lines, words, first_line)
    for span in range(first_span, end_span):
        header = words + span * HEADER_WORDS
        for piece in range(header[FIRST_PIECE], header[END_PIECE], PIECE_WORDS):
            table = words + words[piece + TARGET_TABLE]
            for channel in range(0, channels if words[piece + TARGET_TABLE] else 0, LANES):
                for tap in range(taps - 1):  # oldest first, so that a history can move up within its own pages
                    values = _input(x, stride, words[piece + END_ROW] + 1 - taps + tap, channel, header, history, taps)
                    line = first_line + channel // LINE_FLOATS * (taps - 1) + tap
                    store(_line(pool, page_floats, page_lines, table, line) + channel % LINE_FLOATS, values)


@inlined
def _load_line(pointer: Pointer) -> Floats:
    return load_tile(pointer, 0, 1, LINE_FLOATS)


@subroutine
def _advance(
    state: Pointer, key_dim: int, rows: int, stride: int, inputs: tuple[Pointer, ...], out: Pointer, out_stride: int
) -> None:
    """One pass for each row updates the tile, answers the query and looks up the next row's key."""
    if not rows:  # a second save at one position, which may lie past the buffer's last row
        return
    queries, keys, values, strengths, decays = inputs
    recalled = zeros(1, LINE_FLOATS)
    for k in range(key_dim):
        recalled = fma(_load_line(state + k * LINE_FLOATS), keys[k], recalled)
    for row in range(rows):
        at, next_at, decay = row * stride, min(row + 1, rows - 1) * stride, decays[row * stride]
        for k in range(0, key_dim, LANES):
            prefetch(queries + (at + stride + k))
            prefetch(keys + (at + 2 * stride + k))
        prefetch(values + (at + stride))
        change = (_load_line(values + at) - recalled * decay) * strengths[at]
        answer = recalled = zeros(1, LINE_FLOATS)
        for k in range(key_dim):
            line = fma(change, keys[at + k], _load_line(state + k * LINE_FLOATS) * decay)
            store(state + k * LINE_FLOATS, line)
            answer, recalled = fma(line, queries[at + k], answer), fma(line, keys[next_at + k], recalled)
        store(out + row * out_stride, answer)


def recur(
    first_task: int,
    end_task: int,
    _spans: int,
    mixed: Pointer,
    stride: int,
    words: Pointer,
    pool: Pointer,
    page_floats: int,
    page_lines: int,
    first_line: int,
    key_heads: int,
    key_dim: int,
    value_heads: int,
    value_dim: int,
    out: Pointer,
    out_stride: int,
) -> None:
    """A task is one span's work on [key_dim, 32 values] of one head. `out` has a line for each such tile."""
    state, tiles = stack_floats(_TILE_FLOATS), -(-value_dim // LINE_FLOATS)
    for task in range(first_task, end_task):
        span, tile = divmod(task, value_heads * tiles)
        header, head, tile_line = words + span * HEADER_WORDS, tile // tiles, first_line + tile * key_dim
        for k in range(key_dim):
            values = zeros(1, LINE_FLOATS)
            if header[SOURCE_TABLE]:
                values = _load_line(_line(pool, page_floats, page_lines, words + header[SOURCE_TABLE], tile_line + k))
            store(state + k * LINE_FLOATS, values)
        row = header[FIRST_ROW]
        for piece in range(header[FIRST_PIECE], header[END_PIECE], PIECE_WORDS):
            queries = mixed + (row * stride + head // (value_heads // key_heads) * key_dim)
            all_values = mixed + (row * stride + 2 * key_heads * key_dim)
            strengths = all_values + (value_heads * value_dim + head)
            own_values = all_values + (head * value_dim + tile % tiles * LINE_FLOATS)
            inputs = (queries, queries + key_heads * key_dim, own_values, strengths, strengths + value_heads)
            target, table = out + (row * out_stride + tile * LINE_FLOATS), words[piece + TARGET_TABLE]
            _advance(state, key_dim, words[piece + END_ROW] - row, stride, inputs, target, out_stride)
            for k in range(key_dim if table else 0):
                store(
                    _line(pool, page_floats, page_lines, words + table, tile_line + k),
                    _load_line(state + k * LINE_FLOATS),
                )
            row = words[piece + END_ROW]


def gate_answers(
    first_row: int,
    end_row: int,
    _rows: int,
    answers: Pointer,
    answers_stride: int,
    gates: Pointer,
    gates_stride: int,
    heads: int,
    value_dim: int,
    weight: Pointer,
    epsilon: Pointer,
    out: Pointer,
    out_stride: int,
    overflowed: Pointer,
) -> None:
    """A state that is not finite shows in its answer."""
    padded_dim = -(-value_dim // LINE_FLOATS) * LINE_FLOATS
    for row in range(first_row, end_row):
        target, total = out + row * out_stride, zeros(1, LANES)
        for head in range(heads):
            normalise(
                answers + (row * answers_stride + head * padded_dim),
                value_dim,
                weight,
                epsilon[0],
                target + head * value_dim,
            )
        for k in range(0, heads * value_dim, LANES):
            gate = load(gates + (row * gates_stride + k))
            total = total + load(target + k)
            store(target + k, load(target + k) * times_sigmoid(gate, gate))
        if not math.isfinite(lane_sum(total)):
            overflowed[row] = 1
