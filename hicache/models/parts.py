"""What a block of a layer is, and the simplest kinds. Each adds its result for `x` to the residual stream."""

from typing import Generic, Protocol

from hicache.kernels.interface import Matrix, Matrix_co, Norm, Ops, Rows
from hicache.models.modules import Builder


class Block(Protocol[Matrix_co]):
    def __call__(self, ops: Ops[Rows, Matrix_co], residual: Rows, x: Rows) -> Rows: ...


class Projected(Generic[Matrix]):
    """A block that ends in a projection."""

    output: Matrix

    def features(self, ops: Ops[Rows, Matrix], x: Rows) -> Rows:
        raise NotImplementedError

    def result(self, ops: Ops[Rows, Matrix], x: Rows) -> Rows:
        return ops.linear(self.features(ops, x), self.output)

    def __call__(self, ops: Ops[Rows, Matrix], residual: Rows, x: Rows) -> Rows:
        return ops.add_linear(residual, self.features(ops, x), self.output)


class Mlp(Projected[Matrix]):
    def __init__(self, builder: Builder[Matrix], size: int) -> None:
        spec, names = builder.spec, builder.spec.names
        widths = [size] * (2 if spec.activation.gated else 1)
        self._activation = spec.activation
        self._input = builder.projection(named_outputs(names.mlp_inputs, widths), spec.hidden_size, spec.mlp_bias)
        self.output = builder.projection({names.mlp_output: spec.hidden_size}, size, spec.mlp_bias)

    def features(self, ops: Ops[Rows, Matrix], x: Rows) -> Rows:
        return ops.activate(ops.linear(x, self._input), self._activation)


class NormalisedResult(Generic[Matrix]):
    """Normalises a block's result before it joins the residual stream."""

    def __init__(self, block: Projected[Matrix], norm: Norm) -> None:
        self._block = block
        self._norm = norm

    def __call__(self, ops: Ops[Rows, Matrix], residual: Rows, x: Rows) -> Rows:
        return ops.add(residual, ops.normalise(self._block.result(ops, x), self._norm))


def named_outputs(names: tuple[str, ...], widths: list[int]) -> dict[str, int]:
    """A single name stands for all the widths."""
    return dict(zip(names, widths if len(names) > 1 else [sum(widths)], strict=True))
