"""The transformer decoder."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic

import torch

from hicache.kernels.interface import Attention, Backend, Linear, Matrix, Norm, Ops, Rows
from hicache.models.spec import ModelSpec

ReadTensor = Callable[[str, tuple[int, ...]], torch.Tensor]  # by name and expected shape


@dataclass(frozen=True)
class _Weights:
    """Reads the tensors under one name prefix."""

    read: ReadTensor
    spec: ModelSpec
    prefix: str = ""

    def under(self, name: str) -> "_Weights":
        return _Weights(self.read, self.spec, f"{self.prefix}{name}.")

    def linear(self, name: str, outputs: int, inputs: int, bias: bool = False) -> Linear:
        weight = self.read(f"{self.prefix}{name}.weight", (outputs, inputs))
        return Linear(weight, self.read(f"{self.prefix}{name}.bias", (outputs,)) if bias else None)

    def norm(self, name: str, width: int) -> Norm:
        return Norm(self.read(f"{self.prefix}{name}.weight", (width,)).float(), self.spec.norm_epsilon)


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

    def __init__(self, spec: ModelSpec, read: ReadTensor, backend: Backend[Matrix]) -> None:
        weights, hidden = _Weights(read, spec), spec.hidden_size
        self._blocks: list[tuple[Norm, _SelfAttention[Matrix] | _GatedMlp[Matrix]]] = []
        for index in range(spec.layers):
            layer = weights.under(f"model.layers.{index}")
            attention = _SelfAttention(layer.under("self_attn"), backend, index)
            self._blocks.append((layer.norm("input_layernorm", hidden), attention))
            self._blocks.append(
                (layer.norm("post_attention_layernorm", hidden), _GatedMlp(layer.under("mlp"), backend))
            )
        self._norm = weights.norm("model.norm", hidden)
        self._embedding = self._head = backend.pack(weights.linear("model.embed_tokens", spec.vocab_size, hidden))
        if not spec.tied_embeddings:
            self._head = backend.pack(weights.linear("lm_head", spec.vocab_size, hidden))

    def __call__(self, ops: Ops[Rows, Matrix]) -> Rows:
        hidden = ops.embed(self._embedding)
        for norm, block in self._blocks:
            hidden = block(ops, hidden, ops.rms_norm(hidden, norm))
        return ops.linear(ops.rms_norm(ops.last_rows(hidden), self._norm), self._head)
