"""The GPU back end: prefill runs eagerly, and decode replays a CUDA graph. Nothing here waits for the GPU."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch.nn import functional

from hicache.kernels.cuda import attention as attention_kernels
from hicache.kernels.cuda import rowwise
from hicache.kernels.cuda.attention import Tiling
from hicache.kernels.cuda.batch import Batch, Shape
from hicache.kernels.cuda.device import CudaDevice, Event
from hicache.kernels.interface import Attention, Forward, Linear, Norm, Rope, Span, StepLimits, StepOutput
from hicache.layout import PageLayout

_GRAPH_ROWS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)


class CudaBackend:
    def __init__(self, device: CudaDevice, dtype: torch.dtype) -> None:
        self.kv_dtype = dtype  # unless int8 is asked for; weights and activations always have it
        self.numerics = f"cuda-1 {dtype}"
        self._device = device

    def pack(self, linear: Linear) -> Linear:
        place = functools.partial(torch.Tensor.to, device=self._device.torch_device, dtype=self.kv_dtype, copy=True)
        return Linear(place(linear.weight), None if linear.bias is None else place(linear.bias))

    def pack_gated(self, gate: Linear, up: Linear) -> Linear:
        return Linear.stack(self.pack(gate), self.pack(up))

    def prepare(
        self, forward: Forward[Linear], layout: PageLayout, pages: torch.Tensor, limits: StepLimits
    ) -> "CudaStep":
        return CudaStep(self._device, forward, layout, pages, limits)

    def close(self) -> None:
        self._device.close()


class CudaStep:
    """Call it on the compute stream. Its results are on the GPU, and are ready when that stream is."""

    def __init__(
        self, device: CudaDevice, forward: Forward[Linear], layout: PageLayout, pool: torch.Tensor, limits: StepLimits
    ) -> None:
        self._device = device
        self._forward = forward
        self._limits = limits
        self._graphs: dict[int, Callable[[], None]] = {}
        self._state = _State(device, layout, pool, limits)
        self.drawn = self._state.drawn  # the caller puts each step's sampled tokens here, for the next
        self._logits: torch.Tensor | None = None
        # A first pass over padding alone uploads the constants and shows the model's shapes.
        device.synchronize()
        device.compute.submit(functools.partial(self._run_padding, 1)).synchronize()

    def capture_graphs(self) -> None:
        most = min(self._limits.sequences, _GRAPH_ROWS[-1])
        self._device.compute.submit(lambda: self._state.batch.fill([], 1))
        for rows in sorted({min(rows, most) for rows in _GRAPH_ROWS}, reverse=True):  # smaller ones reuse the memory
            self._graphs[rows] = self._device.capture(functools.partial(self._run, Shape(rows, rows, 0, rows)))

    def __call__(self, spans: Sequence[Span], layer_loads: Sequence[Event] = ()) -> StepOutput:
        """`layer_loads` says, for each layer, when pages that are being restored have arrived."""
        state = self._state
        shape = state.batch.fill(spans, state.prefill_rows)
        graph_rows = min((rows for rows in self._graphs if rows >= shape.rows), default=None)
        if graph_rows and shape.rows == shape.outputs == len(spans):
            for event in layer_loads[-1:]:
                event.wait()
            self._graphs[graph_rows]()
        else:
            self._run(shape, layer_loads)
        assert self._logits is not None
        starts = [0, *accumulate(len(span.tokens) for span in spans)]
        finite = state.overflowed[: len(spans)] == 0
        return StepOutput(self._logits[: shape.outputs], finite, lambda i: state.states[starts[i] : starts[i + 1]])

    def _run_padding(self, rows: int) -> None:
        self._state.batch.fill([], 1)
        self._run(Shape(rows, rows, 0, rows))

    def _run(self, shape: Shape, layer_loads: Sequence[Event] = ()) -> None:
        self._state.overflowed.zero_()
        logits = self._forward(_Ops(self._state, shape, layer_loads))
        if self._logits is None:
            self._logits = logits.new_empty(self._limits.logit_rows, logits.shape[1], dtype=torch.float32)
        self._logits[: len(logits)] = logits


class _State:
    """What lasts from step to step, at addresses that graphs have recorded."""

    def __init__(self, device: CudaDevice, layout: PageLayout, pool: torch.Tensor, limits: StepLimits) -> None:
        self.layout = layout
        self.pool = pool
        self.multiprocessors = device.multiprocessors
        self.batch = Batch(device, layout.page_size, limits)
        self.drawn = torch.zeros(limits.sequences, dtype=torch.int32, device=pool.device)
        self.overflowed = torch.zeros_like(self.drawn)
        self.states = torch.empty(max(limits.tokens, limits.sequences), 0)  # the first pass gives it its width
        self.prefill_rows = 1 << 30  # the most rows of an item that every layer's tile can take
        self._context_tokens = limits.context_tokens
        self._rotations: dict[Rope, torch.Tensor] = {}
        self._norms: dict[Norm, Norm] = {}

    def rotations(self, rope: Rope) -> torch.Tensor:
        if rope not in self._rotations:
            self._rotations[rope] = rope.rotations(self._context_tokens).to(self.pool.device)
        return self._rotations[rope]

    def norm(self, norm: Norm) -> Norm:
        if norm not in self._norms:
            self._norms[norm] = Norm(norm.weight.to(self.pool.device), norm.epsilon)
        return self._norms[norm]


@dataclass(frozen=True)
class _Ops:
    state: _State
    shape: Shape
    layer_loads: Sequence[Event]

    def embed(self, table: Linear) -> torch.Tensor:
        tokens = self.state.batch.rows[: self.shape.rows, 0]
        drawn = self.state.drawn.index_select(0, (~tokens).clamp(min=0))
        return functional.embedding(torch.where(tokens < 0, drawn, tokens), table.weight)

    def rms_norm(self, x: torch.Tensor, norm: Norm) -> torch.Tensor:
        return rowwise.rms_norm(x, self.state.norm(norm).weight, norm.epsilon) if len(x) else x

    def linear(self, x: torch.Tensor, matrix: Linear) -> torch.Tensor:
        return functional.linear(x, matrix.weight, matrix.bias)

    def add_linear(self, residual: torch.Tensor, x: torch.Tensor, matrix: Linear) -> torch.Tensor:
        residual.addmm_(x, matrix.weight.T)
        return residual if matrix.bias is None else residual.add_(matrix.bias)

    def gated_linear(self, x: torch.Tensor, matrix: Linear) -> torch.Tensor:
        return rowwise.silu_gate(self.linear(x, matrix))

    def attend(self, qkv: torch.Tensor, attention: Attention) -> torch.Tensor:
        state, batch, kv = self.state, self.state.batch, self.state.pool[attention.layer]
        if self.layer_loads:
            self.layer_loads[attention.layer].wait()
        query_norm, key_norm = (norm and state.norm(norm) for norm in (attention.query_norm, attention.key_norm))
        rowwise.rope(
            qkv, kv, state.layout, batch.rows, state.rotations(attention.rope), query_norm, key_norm, state.overflowed
        )

        group, head_dim = attention.heads // state.layout.kv_heads, state.layout.head_dim
        prefill = Tiling.for_prefill(group, head_dim)
        state.prefill_rows = min(state.prefill_rows, prefill.rows)
        out = qkv.new_empty(len(qkv), attention.heads * head_dim)
        for items, tiling in [
            (batch.decode_items[: self.shape.decode_items], Tiling(1, group)),
            (batch.prefill_items[: self.shape.prefill_items], prefill),
        ]:
            if len(items):
                attention_kernels.attend(
                    qkv, kv, state.layout, items, batch.tables, out, tiling, attention.window, state.multiprocessors
                )
        return out

    def last_rows(self, x: torch.Tensor) -> torch.Tensor:
        return x.index_select(0, self.state.batch.output_rows[: self.shape.outputs])

    def report(self, states: torch.Tensor) -> None:
        if not self.state.states.numel():
            self.state.states = states.new_empty(len(self.state.states), states.shape[1])
        self.state.states[: len(states)] = states
