"""Everything but the weights that decides what a model computes. It is part of each page key."""

from dataclasses import dataclass, fields, is_dataclass
from typing import Any, Literal

import torch

from hicache.kernels.interface import Activation, DeltaShape, Rope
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
    router: str = "gate"
    transposed: bool = False  # whether the layers' weights are stored as [inputs, outputs]


@dataclass(frozen=True)
class ExpertsSpec:
    count: int
    active: int
    mlp_size: int
    renormalises: bool
    dense_layers: tuple[int, ...] = ()
    has_bias: bool = False
    shared_size: int = 0  # of an expert that every token uses, through a gate
    beside_mlp: bool = False  # a dense MLP and the experts each have norms of their own, and their results add up
    interleaved: bool = False  # whether a stack of experts is [experts, inputs, outputs], with gate and up alternating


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
    sinks: bool = False
    score_growth: tuple[float, int] = (0.0, 1)  # as in `Attention`
    full_heads: tuple[int, int] | None = None  # KV heads and head size where the layers without a window have their own
    full_keys_as_values: bool = False  # whether those layers project once for both
    value_norm: bool = False
    shared_kv_layers: int = 0  # the last layers read the KV of the last layer of their kind that has any
    shared_mlp_size: int | None = None  # where those layers have their own
    layer_input_size: int = 0  # of the embedding that each layer gets for itself
    layer_scales: bool = False  # whether each layer ends by scaling the residual stream
    logit_cap: float | None = None
    gated_attention: bool = False  # each query head comes with a gate for its result
    recurrent_layers: tuple[int, ...] = ()  # those with linear attention, which have state instead of KV
    delta: DeltaShape | None = None

    def window(self, layer: int) -> int | None:
        return self.windows[layer] if self.windows else None

    def kv_shape(self, layer: int) -> tuple[int, int]:
        """KV heads and their size."""
        return self.full_heads if self.full_heads and not self.window(layer) else (self.kv_heads, self.head_dim)

    def shares_kv(self, layer: int) -> bool:
        return layer >= self.layers - self.shared_kv_layers

    def kv_layer(self, layer: int) -> int:
        """Where in a page the KV lies that this layer reads."""
        writers = self._writers()
        return writers.index(max(own for own in writers if own <= layer and self.window(own) == self.window(layer)))

    def page_layout(self, page_size: int, dtype: torch.dtype) -> PageLayout:
        shapes = [self.kv_shape(layer) for layer in self._writers()]
        tail = PageLayout(shapes.count(shapes[-1]), *shapes[-1], page_size, dtype) if shapes[-1] != shapes[0] else None
        state_lines = len(self.recurrent_layers) * self.delta.state_lines if self.delta else 0
        return PageLayout(len(shapes), *shapes[0], page_size, dtype, tail, state_lines)

    def identity(self) -> dict[str, Any]:
        return _set_fields(self)

    def _writers(self) -> list[int]:
        """The layers that write KV, in the order of a page."""
        return sorted(
            set(range(self.layers - self.shared_kv_layers)) - set(self.recurrent_layers),
            key=lambda layer: (self.kv_shape(layer), layer),
        )


def _set_fields(value: Any) -> Any:
    """Fields at their defaults are left out, so that adding a field changes no existing key."""
    if not is_dataclass(value):
        return value
    return {
        field.name: _set_fields(own) for field in fields(value) if (own := getattr(value, field.name)) != field.default
    }
