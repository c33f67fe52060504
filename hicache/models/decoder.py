"""The transformer decoder."""

from dataclasses import dataclass
from typing import Generic, Protocol

import torch

from hicache.kernels.interface import Attention, Backend, Linear, Matrix, Norm, Ops, Rows
from hicache.models.spec import ModelSpec

_EMBEDDING, _HEAD = "model.embed_tokens", "lm_head"


class Tensors(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, shape: tuple[int, ...]) -> torch.Tensor: ...


@dataclass(frozen=True)
class _Weights:
    """Reads the tensors under one name prefix."""

    tensors: Tensors
    spec: ModelSpec
    prefix: str = ""

    def under(self, name: str) -> "_Weights":
        return _Weights(self.tensors, self.spec, f"{self.prefix}{name}.")

    def linear(self, name: str, outputs: int, inputs: int, bias: bool = False) -> Linear:
        weight = self.tensors.read(f"{self.prefix}{name}.weight", (outputs, inputs))
        return Linear(weight, self.tensors.read(f"{self.prefix}{name}.bias", (outputs,)) if bias else None)

    def norm(self, name: str, width: int) -> Norm:
        return Norm(self.tensors.read(f"{self.prefix}{name}.weight", (width,)).float(), self.spec.norm_epsilon)


class _SelfAttention(Generic[Matrix]):
    def __init__(self, weights: _Weights, backend: Backend[Matrix], layer: int) -> None:
        spec = weights.spec
        hidden, bias = spec.hidden_size, spec.attention_bias
        head_counts = {"q_proj": spec.heads, "k_proj": spec.kv_heads, "v_proj": spec.kv_heads}
        parts = [weights.linear(name, heads * spec.head_dim, hidden, bias) for name, heads in head_counts.items()]
        self._qkv = backend.pack(Linear.stack(*parts))
        self._output = backend.pack(weights.linear("o_proj", hidden, spec.heads * spec.head_dim, bias))
        norms = [weights.norm(name, spec.head_dim) for name in ("q_norm", "k_norm") if spec.qk_norm]
        window = spec.windows[layer] if spec.windows else None
        self._attention = Attention(layer, spec.heads, spec.rope, window, *norms)

    def __call__(self, ops: Ops[Rows, Matrix], residual: Rows, x: Rows) -> Rows:
        attended = ops.attend(ops.linear(x, self._qkv), self._attention)
        return ops.add_linear(residual, attended, self._output)


class _GatedMlp(Generic[Matrix]):
    def __init__(self, weights: _Weights, backend: Backend[Matrix]) -> None:
        spec = weights.spec
        gate = weights.linear("gate_proj", spec.mlp_size, spec.hidden_size, spec.mlp_bias)
        up = weights.linear("up_proj", spec.mlp_size, spec.hidden_size, spec.mlp_bias)
        self._gate_up = backend.pack_gated(gate, up)
        self._down = backend.pack(weights.linear("down_proj", spec.hidden_size, spec.mlp_size, spec.mlp_bias))

    def __call__(self, ops: Ops[Rows, Matrix], residual: Rows, x: Rows) -> Rows:
        return ops.add_linear(residual, ops.gated_linear(x, self._gate_up), self._down)


class Decoder(Generic[Matrix]):
    """Embeddings, then blocks that each add to the residual stream from a normalised copy of it."""

    def __init__(self, spec: ModelSpec, tensors: Tensors, backend: Backend[Matrix]) -> None:
        weights, hidden = _Weights(tensors, spec), spec.hidden_size
        self._blocks: list[tuple[Norm, _SelfAttention[Matrix] | _GatedMlp[Matrix]]] = []
        for index in range(spec.layers):
            layer = weights.under(f"model.layers.{index}")
            attention = _SelfAttention(layer.under("self_attn"), backend, index)
            self._blocks.append((layer.norm("input_layernorm", hidden), attention))
            self._blocks.append(
                (layer.norm("post_attention_layernorm", hidden), _GatedMlp(layer.under("mlp"), backend))
            )
        self._norm = weights.norm("model.norm", hidden)
        names = [_EMBEDDING, _HEAD]
        if spec.tied_embeddings:  # a checkpoint may hold either; as in Transformers, two that differ are both used
            names = [name for name in names if f"{name}.weight" in tensors] or [_EMBEDDING]
        embedding, *heads = (weights.linear(name, spec.vocab_size, hidden) for name in names)
        self._embedding = self._head = backend.pack(embedding)
        if heads and not (spec.tied_embeddings and torch.equal(embedding.weight, heads[0].weight)):
            self._head = backend.pack(heads[0])

    def __call__(self, ops: Ops[Rows, Matrix]) -> Rows:
        hidden = ops.embed(self._embedding)
        for norm, block in self._blocks:
            hidden = block(ops, hidden, ops.rms_norm(hidden, norm))
        states = ops.rms_norm(hidden, self._norm)
        ops.report(states)
        return ops.linear(ops.last_rows(states), self._head)
