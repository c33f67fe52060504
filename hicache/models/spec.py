"""Everything but the weights that decides what a model computes. It is part of each page key."""

from dataclasses import dataclass

from hicache.kernels.interface import Rope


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
    attention_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
