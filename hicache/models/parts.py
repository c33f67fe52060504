"""The kinds of block that a layer is made of. Each adds its result for `x` to the residual stream."""

from typing import Generic, Protocol

from hicache.kernels.interface import Attention, Experts, Matrix, Matrix_co, Norm, Ops, Rows
from hicache.models.modules import Builder
from hicache.models.spec import ExpertsSpec


class Block(Protocol[Matrix_co]):
    def __call__(self, ops: Ops[Rows, Matrix_co], residual: Rows, x: Rows) -> Rows: ...


class Projected(Generic[Matrix]):
    """A block that ends in a projection."""

    output: Matrix

    def features(self, ops: Ops[Rows, Matrix], x: Rows) -> Rows:
        raise NotImplementedError

    def __call__(self, ops: Ops[Rows, Matrix], residual: Rows, x: Rows) -> Rows:
        return ops.add_linear(residual, self.features(ops, x), self.output)


class SelfAttention(Projected[Matrix]):
    def __init__(self, builder: Builder[Matrix], layer: int) -> None:
        spec, names = builder.spec, builder.spec.names
        widths = [heads * spec.head_dim for heads in (spec.heads, spec.kv_heads, spec.kv_heads)]
        self._qkv = builder.projection(_outputs(names.qkv, widths), spec.hidden_size, spec.qkv_bias)
        self.output = builder.projection(
            {names.attention_output: spec.hidden_size}, widths[0], spec.attention_output_bias
        )
        norms = (builder.norm("q_norm", spec.head_dim), builder.norm("k_norm", spec.head_dim)) if spec.qk_norm else None
        window = spec.windows[layer] if spec.windows else None
        rope = spec.window_rope if window and spec.window_rope else spec.rope
        self._attention = Attention(layer, spec.heads, rope, window, norms, spec.attention_scale)

    def features(self, ops: Ops[Rows, Matrix], x: Rows) -> Rows:
        return ops.attend(ops.linear(x, self._qkv), self._attention)


class Mlp(Projected[Matrix]):
    def __init__(self, builder: Builder[Matrix]) -> None:
        spec, names = builder.spec, builder.spec.names
        widths = [spec.mlp_size] * (2 if spec.activation.gated else 1)
        self._activation = spec.activation
        self._input = builder.projection(_outputs(names.mlp_inputs, widths), spec.hidden_size, spec.mlp_bias)
        self.output = builder.projection({names.mlp_output: spec.hidden_size}, spec.mlp_size, spec.mlp_bias)

    def features(self, ops: Ops[Rows, Matrix], x: Rows) -> Rows:
        return ops.activate(ops.linear(x, self._input), self._activation)


class MixtureOfExperts(Generic[Matrix]):
    def __init__(self, builder: Builder[Matrix], experts: ExpertsSpec) -> None:
        spec, names, each = builder.spec, builder.spec.names, builder.under("experts")
        self._router = builder.table("gate", experts.count)
        gate, up = (
            each.experts(name, experts.count, (experts.mlp_size, spec.hidden_size)) for name in names.mlp_inputs
        )
        down = each.experts(names.mlp_output, experts.count, (spec.hidden_size, experts.mlp_size))
        self._experts = Experts(gate, up, down, spec.activation, experts.active, experts.renormalises)

    def __call__(self, ops: Ops[Rows, Matrix], residual: Rows, x: Rows) -> Rows:
        return ops.add_experts(residual, x, ops.linear(x, self._router), self._experts)


class NormalisedResult(Generic[Matrix]):
    """Normalises a block's result before it joins the residual stream."""

    def __init__(self, block: Projected[Matrix], norm: Norm) -> None:
        self._block = block
        self._norm = norm

    def __call__(self, ops: Ops[Rows, Matrix], residual: Rows, x: Rows) -> Rows:
        result = ops.linear(self._block.features(ops, x), self._block.output)
        return ops.add(residual, ops.normalise(result, self._norm))


def _outputs(names: tuple[str, ...], widths: list[int]) -> dict[str, int]:
    return dict(zip(names, widths if len(names) > 1 else [sum(widths)], strict=True))
