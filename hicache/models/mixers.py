"""The blocks through which a token sees the tokens before it."""

import torch

from hicache.kernels.interface import Attention, Matrix, Norm, Ops, Rows
from hicache.models.modules import Builder
from hicache.models.parts import Projected, named_outputs


class SelfAttention(Projected[Matrix]):
    def __init__(self, builder: Builder[Matrix], layer: int) -> None:
        spec, names = builder.spec, builder.spec.names
        (kv_heads, head_dim), window, writes = spec.kv_shape(layer), spec.window(layer), not spec.shares_kv(layer)
        query_width = spec.heads * head_dim
        self._qkv = builder.projection(
            self._outputs(builder, query_width, kv_heads * head_dim), spec.hidden_size, spec.qkv_bias
        )
        self.output = builder.projection(
            {names.attention_output: spec.hidden_size}, query_width, spec.attention_output_bias
        )
        norms = [builder.norm(name, head_dim) for name in ("q_norm", "k_norm")[: 1 + writes] if spec.qk_norm]
        if spec.value_norm and writes:
            norms.append(Norm(builder.backend.place(torch.ones(head_dim)), spec.norm_epsilon))
        rope = spec.window_rope if window and spec.window_rope else spec.rope
        sinks = builder.vector("sinks", spec.heads) if spec.sinks else None
        self._attention = Attention(
            spec.kv_layer(layer),
            spec.heads,
            rope,
            window,
            tuple(norms),
            spec.attention_scale,
            sinks,
            writes,
            spec.score_growth,
        )

    def features(self, ops: Ops[Rows, Matrix], x: Rows) -> Rows:
        return ops.attend(ops.linear(x, self._qkv), self._attention)

    def _outputs(self, builder: Builder[Matrix], query_width: int, kv_width: int) -> dict[str, int]:
        return named_outputs(builder.spec.names.qkv, [query_width, kv_width, kv_width])


class SharedKvAttention(SelfAttention[Matrix]):
    """Has only queries, and reads an earlier layer's keys and values."""

    def _outputs(self, builder: Builder[Matrix], query_width: int, kv_width: int) -> dict[str, int]:
        return {"q_proj": query_width}


class KeysAsValuesAttention(SelfAttention[Matrix]):
    def features(self, ops: Ops[Rows, Matrix], x: Rows) -> Rows:
        return ops.attend(ops.take(ops.linear(x, self._qkv), self._columns), self._attention)

    def _outputs(self, builder: Builder[Matrix], query_width: int, kv_width: int) -> dict[str, int]:
        self._columns = (range(query_width + kv_width), range(query_width, query_width + kv_width))
        return {"q_proj": query_width, "k_proj": kv_width}


def mixer(layer: Builder[Matrix], index: int) -> Projected[Matrix]:
    spec, builder = layer.spec, layer.under(layer.spec.names.attention)
    if spec.shares_kv(index):
        return SharedKvAttention(builder, index)
    if spec.full_keys_as_values and not spec.window(index):
        return KeysAsValuesAttention(builder, index)
    return SelfAttention(builder, index)
