"""Routing for a mixture of experts. A choice is one row's use of one expert; sorted choices are slots."""

import math

import numpy as np

from hicache.kernels.cpu.matmul import FIRST_ROW, MATRIX, ROW_COUNT, RUN_WORDS
from hicache.kernels.cpu.pointers import Pointer
from hicache.kernels.cpu.simd import LANES, fma, load, store


def choose_experts(
    first_row: int,
    end_row: int,
    _rows: int,
    scores: Pointer,
    stride: int,
    experts: int,
    active: int,
    renormalises: int,
    scales: Pointer,
    choices: Pointer,
    shares: Pointer,
) -> None:
    """Each row's best experts and their softmax. Overwrites `scores`."""
    for row in range(first_row, end_row):
        own, first = scores + row * stride, row * active
        for choice in range(first, first + active):
            best = 0
            for expert in range(1, experts):
                if own[expert] > own[best]:
                    best = expert
            choices[choice], shares[choice], own[best] = best, own[best], -np.inf
        peak, total = shares[first], np.float32(0)
        for choice in range(first, first + active):
            shares[choice] = math.exp(shares[choice] - peak)
            total += shares[choice]
        for expert in range(0 if renormalises else experts):
            total += math.exp(own[expert] - peak)
        for choice in range(first, first + active):
            shares[choice] = shares[choice] / total * scales[choices[choice]]


def sort_choices(
    _first_task: int,
    _end_task: int,
    rows: int,
    experts: int,
    active: int,
    choices: Pointer,
    cursors: Pointer,
    slot_rows: Pointer,
    runs: Pointer,
    run_rows: int,
    most_runs: int,
) -> None:
    """One task. Replaces each choice with its slot, and cuts each expert's slots into runs."""
    for expert in range(experts):
        cursors[expert] = 0
    for choice in range(rows * active):
        cursors[choices[choice]] += 1
    start = run_count = 0
    for expert in range(experts):
        end = start + cursors[expert]
        for first in range(start, end, run_rows):
            run = runs + run_count * RUN_WORDS
            run[FIRST_ROW], run[ROW_COUNT], run[MATRIX] = first, min(run_rows, end - first), expert
            run_count += 1
        cursors[expert], start = start, end
    for index in range(run_count, most_runs):
        runs[index * RUN_WORDS + ROW_COUNT] = 0
    for choice in range(rows * active):
        slot = cursors[choices[choice]]
        cursors[choices[choice]] = slot + 1
        choices[choice], slot_rows[slot] = slot, choice // active


def add_choices(
    first_row: int,
    end_row: int,
    _rows: int,
    active: int,
    slots: Pointer,
    shares: Pointer,
    results: Pointer,
    residual: Pointer,
    stride: int,
) -> None:
    """In the order of a row's own choices, so that its bits do not depend on the batch."""
    for row in range(first_row, end_row):
        for choice in range(row * active, (row + 1) * active):
            for k in range(0, stride, LANES):
                target = residual + (row * stride + k)
                store(target, fma(load(results + (slots[choice] * stride + k)), shares[choice], load(target)))
