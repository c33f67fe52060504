"""Everything but the weights that decides what a model computes. It is part of each page key."""

from dataclasses import asdict, dataclass, fields
from typing import Any, Literal

import torch

from hicache.kernels.interface import Activation, Rope
from hicache.layout import PageLayout


@dataclass(frozen=True)
class Names:
    """What a family's checkpoints call their modules. Where there is one name for several, they are fused."""

    root: str = "model"
    embedding: str = "embed_tokens"
    positions: str = ""
    layers: str = "layers"
    final_norm: str = "norm"
    # The norm before a block, and if there is a second, the norm of its result.
    attention_norms: tuple[str, ...] = ("input_layernorm",)
    mlp_norms: tuple[str, ...] = ("post_attention_layernorm",)
    attention: str = "self_attn"
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    attention_output: str = "o_proj"
    mlp: str = "mlp"
    mlp_inputs: tuple[str, ...] = ("gate_proj", "up_proj")
    mlp_output: str = "down_proj"
    transposed: bool = False  # whether the layers' weights are stored as [inputs, outputs]


@dataclass(frozen=True)
class ExpertsSpec:
    count: int
    active: int
    mlp_size: int
    renormalises: bool
    dense_layers: tuple[int, ...] = ()


@dataclass(frozen=True)
class ModelSpec:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_epsilon: float
    rope: Rope
    tied_embeddings: bool
    qkv_bias: bool = False
    attention_output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    windows: tuple[int | None, ...] = ()  # for each layer, how many tokens it sees; empty if all see all
    window_rope: Rope | None = None  # where the layers with a window have their own
    attention_scale: float | None = None
    embedding_scale: float | None = None
    learned_positions: int = 0
    norm: Literal["rms", "rms_from_one", "layer"] = "rms"  # the second scales by 1 + weight
    activation: Activation = Activation()
    experts: ExpertsSpec | None = None
    names: Names = Names()

    def page_layout(self, page_size: int, dtype: torch.dtype) -> PageLayout:
        return PageLayout(self.layers, self.kv_heads, self.head_dim, page_size, dtype)

    def identity(self) -> dict[str, Any]:
        """Fields at their defaults are left out, so that adding a field changes no existing key."""
        values = asdict(self)
        return {field.name: values[field.name] for field in fields(self) if getattr(self, field.name) != field.default}
