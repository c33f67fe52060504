"""A checkpoint's modules and where each went in the back end, so that they can be replaced there."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Generic, Protocol

import torch

from hicache.errors import ConfigError
from hicache.kernels.forms import Form, Weight, form_of, order_of
from hicache.kernels.interface import Backend, Linear, Matrix, Norm
from hicache.models.spec import ModelSpec


class Tensors(Protocol):
    def has(self, module: str) -> bool: ...

    def weight(self, module: str, shape: tuple[int, int], transposed: bool = False) -> Weight: ...

    def vector(self, module: str, key: str, size: int) -> torch.Tensor: ...


@dataclass(frozen=True)
class LinearModule:
    name: str
    shape: tuple[int, int]
    has_bias: bool = False
    transposed: bool = False

    def read(self, tensors: Tensors) -> Linear:
        bias = tensors.vector(self.name, "bias", self.shape[0]) if self.has_bias else None
        return Linear(tensors.weight(self.name, self.shape, self.transposed), bias)


@dataclass(frozen=True)
class Placed(Generic[Matrix]):
    """A linear module as one part of a matrix."""

    module: LinearModule
    matrix: Matrix
    index: int
    form: Form
    order: torch.Tensor | None


@dataclass(frozen=True)
class NormModule:
    name: str
    norm: Norm
    shift: float

    def load(self, tensors: Tensors) -> None:
        self.norm.weight.copy_(tensors.vector(self.name, "weight", len(self.norm.weight)).float() + self.shift)
        if self.norm.bias is not None:
            self.norm.bias.copy_(tensors.vector(self.name, "bias", len(self.norm.bias)))


@dataclass
class Modules(Generic[Matrix]):
    linears: dict[str, Placed[Matrix]] = field(default_factory=dict)
    norms: dict[str, NormModule] = field(default_factory=dict)
    adaptable: list[tuple[Matrix, list[LinearModule]]] = field(default_factory=list)


@dataclass(frozen=True)
class Builder(Generic[Matrix]):
    """Reads and packs the modules under one name prefix."""

    spec: ModelSpec
    tensors: Tensors
    backend: Backend[Matrix]
    modules: Modules[Matrix]
    prefix: str = ""

    def under(self, name: str) -> "Builder[Matrix]":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def table(self, name: str, rows: int) -> Matrix:
        """A row of the hidden size for each token, position or expert."""
        return self._pack([LinearModule(self.prefix + name, (rows, self.spec.hidden_size))], self.backend.pack)

    def projection(self, outputs: Mapping[str, int], inputs: int, has_bias: bool) -> Matrix:
        transposed = self.spec.names.transposed
        parts = [
            LinearModule(self.prefix + name, (rows, inputs), has_bias, transposed) for name, rows in outputs.items()
        ]
        matrix = self._pack(parts, self.backend.pack)
        self.modules.adaptable.append((matrix, parts))
        return matrix

    def experts(self, name: str, count: int, shape: tuple[int, int]) -> Matrix:
        def pack(*experts: Linear) -> Matrix:
            weights = [expert.weight for expert in experts]
            if len(set(map(form_of, weights))) > 1 or any(order_of(weight) is not None for weight in weights):
                raise ConfigError(f"{self.prefix}*.{name} must all have one encoding, without act-order")
            return self.backend.pack_experts(experts)

        return self._pack([LinearModule(f"{self.prefix}{index}.{name}", shape) for index in range(count)], pack)

    def norm(self, name: str, width: int) -> Norm:
        spec, zeros = self.spec, torch.zeros(width)
        norm = Norm(
            self.backend.place(zeros), spec.norm_epsilon, self.backend.place(zeros) if spec.norm == "layer" else None
        )
        module = NormModule(self.prefix + name, norm, shift=float(spec.norm == "rms_from_one"))
        module.load(self.tensors)
        self.modules.norms[module.name] = module
        return norm

    def _pack(self, parts: list[LinearModule], pack: Callable[..., Matrix]) -> Matrix:
        linears = [part.read(self.tensors) for part in parts]
        matrix = pack(*linears)
        for index, (part, linear) in enumerate(zip(parts, linears, strict=True)):
            self.modules.linears[part.name] = Placed(
                part, matrix, index, form_of(linear.weight), order_of(linear.weight)
            )
        return matrix
