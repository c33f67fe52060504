"""The CPU back end: runs a forward pass once to record it, then replays it for every step."""

import functools
import platform
import weakref
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from hicache.errors import ConfigError
from hicache.kernels.cpu import attention as attention_kernels
from hicache.kernels.cpu import matmul, rowwise
from hicache.kernels.cpu.batch import ITEM_AXIS, OUTPUT_AXIS, TOKEN_AXIS, Batch
from hicache.kernels.cpu.matmul import Packer, Panels
from hicache.kernels.cpu.program import Fixed, Grid, Program
from hicache.kernels.cpu.simd import CPU_FEATURES, LANES
from hicache.kernels.interface import Attention, Forward, Linear, Norm, Span, Step, StepLimits, StepOutput
from hicache.layout import PageLayout, round_up
from hicache.system import reserve_memory
from hicache.workers import Workers

_NO_WINDOW = 1 << 62


class CpuBackend:
    numerics = "cpu-1"
    kv_dtype = torch.float16

    def __init__(self, threads: int) -> None:
        if platform.machine() == "x86_64" and not {"+avx2", "+fma", "+f16c"} <= CPU_FEATURES:
            raise ConfigError("this processor lacks AVX2, FMA or F16C, which the CPU kernels need")
        self._threads = threads
        self._helpers = Workers(threads - 1, "hicache-kernels")
        self._packer = Packer()

    def pack(self, linear: Linear) -> Panels:
        return self._packer.pack(linear)

    def pack_gated(self, gate: Linear, up: Linear) -> Panels:
        return self._packer.pack(gate, up)

    def prepare(self, forward: Forward[Panels], layout: PageLayout, pages: torch.Tensor, limits: StepLimits) -> Step:
        program, batch = Program(self._helpers, self._threads), Batch(layout, limits)
        recorder = _Recorder(program, batch, layout, pages, limits)
        result = forward(recorder)
        logits, states = (rows.memory[:, : rows.width] for rows in (result, recorder.states or result))

        def step(spans: Sequence[Span]) -> StepOutput:
            rows = batch.fill(spans)
            extents = batch.extents.tolist()
            program.run(extents)
            finite = [not batch.overflowed[span_rows].any() for span_rows in rows]
            return StepOutput(logits[: extents[result.axis]], torch.tensor(finite), lambda index: states[rows[index]])

        step([Span([0], 0, [0], logit_rows=1)])  # starts the threads and touches the buffers
        return step

    def close(self) -> None:
        self._helpers.shutdown()


@dataclass(frozen=True)
class _Rows:
    memory: torch.Tensor  # [most rows along the axis, stride], float32
    width: int
    axis: int

    @property
    def stride(self) -> int:
        return self.memory.shape[1]


class _Recorder:
    """`Ops` that record kernel calls. A buffer is reused once the model lets go of it."""

    def __init__(
        self, program: Program, batch: Batch, layout: PageLayout, pages: torch.Tensor, limits: StepLimits
    ) -> None:
        self.states: _Rows | None = None
        self._record = program.record
        self._batch = batch
        self._layout = layout
        self._kv = pages.view(layout.dtype).view(-1)
        self._heights = {TOKEN_AXIS: limits.tokens, OUTPUT_AXIS: limits.logit_rows, ITEM_AXIS: batch.max_slots}
        self._rotations = functools.cache(lambda rope: rope.rotations(limits.context_tokens))
        self._idle: dict[tuple[int, int], list[torch.Tensor]] = defaultdict(list)

    def embed(self, table: Panels) -> _Rows:
        out = self._allocate(TOKEN_AXIS, table.inputs)
        self._record(matmul.embed, Grid(out.axis), self._batch.tokens, table.weights, out.width, out.memory, out.stride)
        return out

    def rms_norm(self, x: _Rows, norm: Norm) -> _Rows:
        out = self._allocate(x.axis, x.width)
        self._record(rowwise.rms_norm, Grid(x.axis), x.memory, x.stride, x.width, _pack_norm(norm), out.memory)
        return out

    def linear(self, x: _Rows, matrix: Panels) -> _Rows:
        return self._multiply(x, matrix, self._allocate(x.axis, matrix.outputs), matmul.OVERWRITE)

    def add_linear(self, residual: _Rows, x: _Rows, matrix: Panels) -> _Rows:
        return self._multiply(x, matrix, residual, matmul.ACCUMULATE)

    def gated_linear(self, x: _Rows, matrix: Panels) -> _Rows:
        return self._multiply(x, matrix, self._allocate(x.axis, matrix.outputs), matmul.GATE)

    def attend(self, qkv: _Rows, attention: Attention) -> _Rows:
        batch, layout, heads = self._batch, self._layout, attention.heads
        shape = (layout.kv_heads, Fixed(heads // layout.kv_heads), Fixed(layout.head_dim))
        kv = (self._kv[attention.layer * layout.layer_elements :], layout.slice_bytes // layout.dtype.itemsize)
        slot_stride = attention_kernels.PARTIAL_VALUES + round_up(layout.head_dim, LANES)
        slots = self._allocate(ITEM_AXIS, heads * slot_stride)
        queries, out = (self._allocate(TOKEN_AXIS, heads * layout.head_dim) for _ in range(2))
        self._record(
            rowwise.rope,
            Grid(TOKEN_AXIS),
            *(qkv.memory, qkv.stride, batch.positions, self._rotations(attention.rope)),
            *(_pack_norm(attention.query_norm), attention.query_norm is not None),
            *(_pack_norm(attention.key_norm), attention.key_norm is not None),
            *(*shape, queries.memory, *kv, batch.row_blocks, batch.overflowed),
        )
        self._record(
            attention_kernels.attention,
            Grid(ITEM_AXIS, parts=layout.kv_heads),
            *(batch.items, batch.extents[TOKEN_AXIS:], batch.positions, batch.row_slots, batch.tables),
            *(*shape, queries.memory, *kv, slots.memory, slot_stride, attention.window or _NO_WINDOW),
        )
        self._record(
            attention_kernels.attention_merge,
            Grid(TOKEN_AXIS, parts=heads),
            *(batch.row_slots, heads, layout.head_dim, slots.memory, slot_stride, out.memory, out.stride),
        )
        return out

    def last_rows(self, x: _Rows) -> _Rows:
        out = self._allocate(OUTPUT_AXIS, x.width)
        self._record(rowwise.gather_rows, Grid(out.axis), x.memory, x.stride, self._batch.output_rows, out.memory)
        return out

    def report(self, states: _Rows) -> None:
        self.states = states

    def _multiply(self, x: _Rows, matrix: Panels, out: _Rows, mode: int) -> _Rows:
        panels = len(matrix.weights)
        self._record(
            matmul.matmul,
            Grid(x.axis, matrix.group_rows, panels),
            *(x.memory, Fixed(x.stride), matrix.weights, matrix.bias, panels, matrix.inputs, matrix.group_rows),
            *(out.memory, out.stride, mode),
        )
        return out

    def _allocate(self, axis: int, width: int) -> _Rows:
        idle = self._idle[axis, width]
        if not idle:
            # An odd number of cache lines spreads a tile's rows over the cache's sets.
            height, stride = self._heights[axis], round_up(width, 2 * LANES) + LANES
            idle.append(torch.frombuffer(reserve_memory(4 * height * stride), dtype=torch.float32).view(height, stride))
        rows = _Rows(idle.pop(), width, axis)
        weakref.finalize(rows, idle.append, rows.memory)
        return rows


def _pack_norm(norm: Norm | None) -> torch.Tensor:
    return torch.cat([norm.weight, torch.tensor([norm.epsilon])]) if norm else torch.empty(0)
