"""Matrices in a device's memory, as the CPU and GPU back ends both keep them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby

import torch

from hicache.kernels.forms import CodeFormat, Form, Quantised, Weight, form_of, order_of, same_order
from hicache.kernels.interface import ADAPTER_SLOTS, Linear, LowRank, Span
from hicache.layout import round_up

# The columns of a table that tells a kernel where each of several matrices lies.
TABLE_WORDS = 4
WEIGHTS_ADDRESS, BIAS_ADDRESS, OUTPUTS, INPUTS = range(TABLE_WORDS)


@dataclass(frozen=True, eq=False)
class Segment:
    """Outputs that have one form, so that one kernel call computes them."""

    form: Form
    weights: torch.Tensor  # the first dimension runs over panels of outputs
    bias: torch.Tensor | None
    order: torch.Tensor | None  # as in `Quantised`
    column: int  # of its first output in the matrix
    outputs: int
    inputs: int

    def table_row(self) -> list[int]:
        return [self.weights.data_ptr(), 0 if self.bias is None else self.bias.data_ptr(), self.outputs, self.inputs]


@dataclass(eq=False)
class PackedMatrix:
    segments: list[Segment]
    parts: list[Segment]  # a view for each of the projections that were packed
    table: torch.Tensor  # a row for each segment
    adapter_tables: torch.Tensor  # [2, slots, TABLE_WORDS]: each adapter's two factors; an empty slot has no outputs
    adapters: dict[int, list[Segment]] = field(default_factory=dict)  # keeps those addresses alive

    @property
    def inputs(self) -> int:
        return self.segments[0].inputs

    @property
    def outputs(self) -> int:
        return sum(segment.outputs for segment in self.segments)


def adapter_runs(spans: Sequence[Span], most_rows: int) -> list[tuple[int, int, int]]:
    """The first row, the row count and the slot of each run of rows with one adapter."""
    runs, end = [], 0
    for slot, neighbours in groupby(spans, key=lambda span: span.adapter):
        start, end = end, end + sum(len(span.tokens) for span in neighbours)
        if slot is not None:
            runs += [(first, min(most_rows, end - first), slot) for first in range(start, end, most_rows)]
    return runs


class Packer(ABC):
    """The weights' side of a `Backend`. A subclass lays out plain floats, and supplies the memory."""

    panel_width: int  # outputs in a panel of codes
    adapter_dtype: torch.dtype

    def __init__(self, device: torch.device) -> None:
        self._torch_device = device

    def pack(self, *parts: Linear) -> PackedMatrix:
        runs = [[parts[0]]]
        for part in parts[1:]:
            if self._can_follow(runs[-1][-1], part):
                runs[-1].append(part)
            else:
                runs.append([part])
        return self._pack_runs(runs)

    def pack_experts(self, experts: Sequence[Linear]) -> PackedMatrix:
        return self._pack_runs([[expert] for expert in experts])

    def place(self, vector: torch.Tensor) -> torch.Tensor:
        return vector.to(self._torch_device, torch.float32, copy=True)

    def rewrite(self, matrix: PackedMatrix, index: int, part: Linear) -> None:
        self._write(matrix.parts[index], part)

    def keeps(self, dtype: torch.dtype) -> bool:
        return self._float_form(dtype) == dtype

    def unpack(self, matrix: PackedMatrix, index: int) -> torch.Tensor:
        part = matrix.parts[index]
        return self._read_floats(part.weights)[: part.outputs]

    def adapt(self, matrix: PackedMatrix, slot: int, change: LowRank | None) -> None:
        factors = [self._new_adapter_factor(weight) for weight in change or ()]
        rows = [factor.table_row() for factor in factors] or [[0] * TABLE_WORDS] * 2
        matrix.adapter_tables[:, slot] = torch.tensor(rows)
        matrix.adapters[slot] = factors

    @abstractmethod
    def _float_form(self, dtype: torch.dtype) -> torch.dtype: ...

    @abstractmethod
    def _float_shape(self, outputs: int, inputs: int) -> tuple[int, ...]: ...

    @abstractmethod
    def _allocate(self, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor: ...

    @abstractmethod
    def _write_floats(self, target: torch.Tensor, weight: torch.Tensor) -> None: ...

    @abstractmethod
    def _read_floats(self, weights: torch.Tensor) -> torch.Tensor: ...

    @abstractmethod
    def _new_bias(self, outputs: int) -> torch.Tensor: ...

    def _form(self, weight: Weight) -> Form:
        form = form_of(weight)
        return form if isinstance(form, CodeFormat) else self._float_form(form)

    def _shape(self, form: Form, outputs: int, inputs: int) -> tuple[int, ...]:
        if isinstance(form, CodeFormat):
            width = self.panel_width
            return round_up(outputs, width) // width, inputs // form.slab_inputs, form.slab_bytes(width)
        return self._float_shape(outputs, inputs)

    def _can_follow(self, left: Linear, right: Linear) -> bool:
        form, (outputs, inputs) = self._form(left.weight), left.weight.shape
        fills_its_panels = self._shape(form, outputs, inputs) != self._shape(form, outputs + 1, inputs)
        alike = form == self._form(right.weight) and (left.bias is None) == (right.bias is None)
        return fills_its_panels and alike and same_order(order_of(left.weight), order_of(right.weight))

    def _pack_runs(self, runs: list[list[Linear]]) -> PackedMatrix:
        segments: list[Segment] = []
        views: list[Segment] = []
        column = 0
        for run in runs:
            first, outputs = run[0], sum(part.weight.shape[0] for part in run)
            form, order, inputs = self._form(first.weight), order_of(first.weight), first.weight.shape[1]
            dtype = torch.uint8 if isinstance(form, CodeFormat) else form
            weights = self._allocate(dtype, self._shape(form, outputs, inputs))
            bias = None if first.bias is None else self._new_bias(outputs)
            order = None if order is None else order.to(self._torch_device, torch.int64)
            segments.append(Segment(form, weights, bias, order, column, outputs, inputs))
            for part in run:
                height = part.weight.shape[0]
                panels = self._shape(form, height, inputs)[0]
                views.append(Segment(form, weights[:panels], bias, order, column, height, inputs))
                self._write(views[-1], part)
                weights, bias, column = weights[panels:], None if bias is None else bias[height:], column + height
        table = torch.tensor([segment.table_row() for segment in segments], device=self._torch_device)
        return PackedMatrix(segments, views, table, table.new_zeros(2, ADAPTER_SLOTS, TABLE_WORDS))

    def _write(self, view: Segment, part: Linear) -> None:
        if isinstance(part.weight, Quantised):
            part.weight.pack(view.weights, self.panel_width)
        else:
            self._write_floats(view.weights, part.weight)
        if view.bias is not None and part.bias is not None:
            view.bias[: view.outputs] = part.bias

    def _new_adapter_factor(self, weight: torch.Tensor) -> Segment:
        """Unlike the model's weights, its memory goes back when it is dropped."""
        memory = torch.empty(self._float_shape(*weight.shape), dtype=self.adapter_dtype, device=self._torch_device)
        self._write_floats(memory, weight)
        return Segment(self.adapter_dtype, memory, None, None, 0, *weight.shape)
