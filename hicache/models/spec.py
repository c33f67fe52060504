"""Everything but the weights that decides what a model computes. It is part of each page key."""

from dataclasses import asdict, dataclass, fields
from typing import Any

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
    windows: tuple[int | None, ...] = ()  # for each layer, how many tokens it sees; empty if all see all

    def identity(self) -> dict[str, Any]:
        """Fields at their defaults are left out, so that adding a field changes no existing key."""
        values = asdict(self)
        return {field.name: values[field.name] for field in fields(self) if values[field.name] != field.default}
