"""From a Transformers config to our own spec, one function for each `model_type`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from hicache.errors import ConfigError
from hicache.kernels.interface import Rope
from hicache.models.spec import ModelSpec

# The other kinds change their frequencies with the prompt's length, which would make KV stale.
_FIXED_ROPE_SCALINGS = ("linear", "llama3", "yarn")


def _llama(config: Any) -> ModelSpec:
    if config.hidden_act != "silu":
        raise ConfigError(f"the activation {config.hidden_act!r} is not supported; 'silu' is")
    return ModelSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        layers=config.num_hidden_layers,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=config.head_dim,
        norm_epsilon=config.rms_norm_eps,
        rope=_rope(config),
        tied_embeddings=config.tie_word_embeddings,
        attention_bias=config.attention_bias,
        mlp_bias=getattr(config, "mlp_bias", False),
    )


def _qwen3(config: Any) -> ModelSpec:
    windows = tuple(config.sliding_window if kind == "sliding_attention" else None for kind in config.layer_types)
    return replace(_llama(config), qk_norm=True, windows=windows if any(windows) else ())


FAMILIES: dict[str, Callable[[Any], ModelSpec]] = {"llama": _llama, "qwen3": _qwen3}


def family(model_type: str | None) -> Callable[[Any], ModelSpec]:
    if model_type not in FAMILIES:
        raise ConfigError(f"the architecture {model_type!r} is not supported; these are: {', '.join(FAMILIES)}")
    return FAMILIES[model_type]


def _rope(config: Any) -> Rope:
    kind = config.rope_parameters["rope_type"]
    if kind == "default":
        exponents = torch.arange(0, config.head_dim, 2, dtype=torch.float32) / config.head_dim
        return Rope(tuple((1.0 / config.rope_parameters["rope_theta"] ** exponents).tolist()))
    if kind not in _FIXED_ROPE_SCALINGS:
        raise ConfigError(f"RoPE scaling {kind!r} is not supported; these are: {', '.join(_FIXED_ROPE_SCALINGS)}")
    frequencies, magnitude = ROPE_INIT_FUNCTIONS[kind](config)
    return Rope(tuple(frequencies.tolist()), float(magnitude))
