"""A checkpoint's modules and where each went in the back end, so that they can be replaced there."""

import math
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

    def vector(self, module: str, key: str, shape: tuple[int, ...]) -> torch.Tensor: ...


@dataclass(frozen=True)
class LinearModule:
    name: str
    shape: tuple[int, int]
    has_bias: bool = False
    transposed: bool = False

    def read(self, tensors: Tensors) -> Linear:
        bias = tensors.vector(self.name, "bias", self.shape[:1]) if self.has_bias else None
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
class Vector:
    """A small tensor, such as a norm's weight, and its float32 copy in the back end."""

    module: str
    key: str
    shape: tuple[int, ...]
    convert: Callable[[torch.Tensor], torch.Tensor]
    placed: torch.Tensor

    def load(self, tensors: Tensors) -> None:
        self.placed.copy_(self.convert(tensors.vector(self.module, self.key, self.shape).float()).flatten())


@dataclass
class Modules(Generic[Matrix]):
    linears: dict[str, Placed[Matrix]] = field(default_factory=dict)
    vectors: list[Vector] = field(default_factory=list)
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

    def table(self, name: str, rows: int, width: int | None = None, has_bias: bool = False) -> Matrix:
        """A row for each token, position or expert, by default of the hidden size."""
        module = LinearModule(self.prefix + name, (rows, width or self.spec.hidden_size), has_bias)
        return self._pack([module], self.backend.pack)

    def projection(self, outputs: Mapping[str, int], inputs: int, has_bias: bool = False) -> Matrix:
        transposed = self.spec.names.transposed
        parts = [
            LinearModule(self.prefix + name, (rows, inputs), has_bias, transposed) for name, rows in outputs.items()
        ]
        matrix = self._pack(parts, self.backend.pack)
        self.modules.adaptable.append((matrix, parts))
        return matrix

    def experts(self, name: str, count: int, shape: tuple[int, int], has_bias: bool) -> Matrix:
        def pack(*experts: Linear) -> Matrix:
            weights = [expert.weight for expert in experts]
            if len(set(map(form_of, weights))) > 1 or any(order_of(weight) is not None for weight in weights):
                raise ConfigError(f"{self.prefix}*.{name} must all have one encoding, without act-order")
            return self.backend.pack_experts(experts)

        return self._pack(
            [LinearModule(f"{self.prefix}{index}.{name}", shape, has_bias) for index in range(count)], pack
        )

    def vector(
        self, name: str, *shape: int, convert: Callable[[torch.Tensor], torch.Tensor] = lambda x: x
    ) -> torch.Tensor:
        module, _, key = (self.prefix + name).rpartition(".")
        vector = Vector(module, key, shape, convert, self.backend.place(torch.zeros(math.prod(shape))))
        vector.load(self.tensors)
        self.modules.vectors.append(vector)
        return vector.placed

    def norm(self, name: str, width: int) -> Norm:
        shift = float(self.spec.norm == "rms_from_one")
        weight = self.vector(f"{name}.weight", width, convert=lambda weight: weight + shift)
        return Norm(
            weight, self.spec.norm_epsilon, self.vector(f"{name}.bias", width) if self.spec.norm == "layer" else None
        )

    def _pack(self, parts: list[LinearModule], pack: Callable[..., Matrix]) -> Matrix:
        linears = [part.read(self.tensors) for part in parts]
        matrix = pack(*linears)
        for index, (part, linear) in enumerate(zip(parts, linears, strict=True)):
            self.modules.linears[part.name] = Placed(
                part, matrix, index, form_of(linear.weight), order_of(linear.weight)
            )
        return matrix
