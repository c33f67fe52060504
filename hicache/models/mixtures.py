"""The blocks that route each token to a few of many experts."""

from dataclasses import replace
from typing import Generic

from hicache.kernels.interface import Activation, Experts, Matrix, Norm, Ops, Rows
from hicache.models.modules import Builder
from hicache.models.parts import Mlp
from hicache.models.spec import ExpertsSpec


class MixtureOfExperts(Generic[Matrix]):
    def __init__(self, builder: Builder[Matrix], experts: ExpertsSpec) -> None:
        self._router = builder.table(builder.spec.names.router, experts.count, has_bias=experts.has_bias)
        self._experts = _experts(builder, experts)

    def __call__(self, ops: Ops[Rows, Matrix], residual: Rows, x: Rows) -> Rows:
        return ops.add_experts(residual, x, ops.linear(x, self._router), self._experts)


class WithSharedExpert(MixtureOfExperts[Matrix]):
    def __init__(self, builder: Builder[Matrix], experts: ExpertsSpec) -> None:
        super().__init__(builder, experts)
        self._shared = Mlp(builder.under("shared_expert"), experts.shared_size)
        self._gate = builder.projection({"shared_expert_gate": 1}, builder.spec.hidden_size)

    def __call__(self, ops: Ops[Rows, Matrix], residual: Rows, x: Rows) -> Rows:
        share = ops.activate(ops.linear(x, self._gate), Activation("sigmoid", gated=False))
        return super().__call__(ops, ops.add(residual, ops.multiply(self._shared.result(ops, x), share)), x)


class ExpertsBesideMlp(Generic[Matrix]):
    """Gemma 4's: the MLP, the router and the experts each see the residual stream through a norm of their own."""

    def __init__(self, layer: Builder[Matrix], experts: ExpertsSpec, mlp: Mlp[Matrix]) -> None:
        width = layer.spec.hidden_size
        self._mlp = mlp
        self._router = layer.table("router.proj", experts.count)
        router_weight = layer.vector("router.scale", width, convert=lambda scale: scale * width**-0.5)
        self._before_router = Norm(router_weight, layer.spec.norm_epsilon)
        self._experts = replace(_experts(layer, experts), scales=layer.vector("router.per_expert_scale", experts.count))
        self._before_experts = layer.norm("pre_feedforward_layernorm_2", width)
        self._after_mlp, self._after_experts, self._after_both = (
            layer.norm(f"post_feedforward_layernorm{suffix}", width) for suffix in ("_1", "_2", "")
        )

    def __call__(self, ops: Ops[Rows, Matrix], residual: Rows, x: Rows) -> Rows:
        dense = ops.normalise(self._mlp.result(ops, x), self._after_mlp)
        scores = ops.linear(ops.normalise(residual, self._before_router), self._router)
        zeros = ops.scale(x, 0.0)
        routed = ops.add_experts(zeros, ops.normalise(residual, self._before_experts), scores, self._experts)
        both = ops.add(dense, ops.normalise(routed, self._after_experts))
        return ops.add(residual, ops.normalise(both, self._after_both))


def _experts(builder: Builder[Matrix], experts: ExpertsSpec) -> Experts[Matrix]:
    spec, each, shape = builder.spec, builder.under("experts"), (experts.mlp_size, builder.spec.hidden_size)
    gate, up = (each.experts(name, experts.count, shape, experts.has_bias) for name in spec.names.mlp_inputs)
    down = each.experts(spec.names.mlp_output, experts.count, shape[::-1], experts.has_bias)
    return Experts(gate, up, down, spec.activation, experts.active, experts.renormalises)
