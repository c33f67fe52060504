"""From a Transformers config to our own spec, one function for each `model_type`.

Each also takes the longest context that will be served, which fixes RoPE's frequencies for good.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from hicache.errors import ConfigError
from hicache.kernels.interface import MAX_KEY_DIM, Activation, DeltaShape, Rope
from hicache.models.spec import ExpertsSpec, ModelSpec, Names

Family = Callable[[Any, int], ModelSpec]

_ROPE_SCALINGS = ("linear", "llama3", "yarn", "longrope", "dynamic", "proportional")
_ACTIVATIONS: dict[str, Literal["silu", "gelu"]] = {"silu": "silu", "gelu_new": "gelu", "gelu_pytorch_tanh": "gelu"}


def _llama(config: Any, length: int) -> ModelSpec:
    spec = _common(config, _rope(config, length), config.hidden_act)
    return replace(spec, mlp_bias=getattr(config, "mlp_bias", False))


def _mistral(config: Any, length: int) -> ModelSpec:
    window = config.sliding_window
    return replace(_llama(config, length), windows=(window,) * config.num_hidden_layers if window else ())


def _mixtral(config: Any, length: int) -> ModelSpec:
    experts = ExpertsSpec(config.num_local_experts, config.num_experts_per_tok, config.intermediate_size, True)
    names = Names(mlp="block_sparse_moe", mlp_inputs=("w1", "w3"), mlp_output="w2")
    return replace(_mistral(config, length), experts=experts, names=names)


def _phi3(config: Any, length: int) -> ModelSpec:
    return replace(_mistral(config, length), names=Names(qkv=("qkv_proj",), mlp_inputs=("gate_up_proj",)))


def _qwen2(config: Any, length: int) -> ModelSpec:
    return replace(_llama(config, length), qkv_bias=True, windows=_windows(config))


def _qwen3(config: Any, length: int) -> ModelSpec:
    return replace(_llama(config, length), qk_norm=True, windows=_windows(config))


def _qwen3_moe(config: Any, length: int) -> ModelSpec:
    layers = range(config.num_hidden_layers)
    dense = tuple(
        index for index in layers if index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step
    )
    experts = ExpertsSpec(
        config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size, config.norm_topk_prob, dense
    )
    return replace(_mistral(config, length), qk_norm=True, experts=experts)


def _qwen3_5(config: Any, length: int) -> ModelSpec:
    keys, values = (
        (config.linear_num_key_heads, config.linear_key_head_dim),
        (config.linear_num_value_heads, config.linear_value_head_dim),
    )
    delta = DeltaShape(*keys, *values, config.linear_conv_kernel_dim)
    if delta.key_dim % 16 or delta.value_dim % 16 or delta.key_dim > MAX_KEY_DIM or delta.value_heads % delta.key_heads:
        raise ConfigError(
            f"linear attention needs head sizes in steps of 16, keys of at most {MAX_KEY_DIM}, and whole groups"
        )
    if "full_attention" not in config.layer_types or config.hidden_act != "silu":
        raise ConfigError(f"{config.model_type} needs SiLU, and at least one layer of full attention")
    recurrent = tuple(index for index, kind in enumerate(config.layer_types) if kind == "linear_attention")
    return replace(
        _llama(config, length),
        qk_norm=True,
        norm="rms_from_one",
        gated_attention=True,
        recurrent_layers=recurrent,
        delta=delta,
    )


def _qwen3_5_moe(config: Any, length: int) -> ModelSpec:
    shared_size = config.shared_expert_intermediate_size
    experts = ExpertsSpec(
        config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size, True, shared_size=shared_size
    )
    return replace(_qwen3_5(config, length), experts=experts)


def _ministral3(config: Any, length: int) -> ModelSpec:
    rope = config.rope_parameters
    growth = (rope["llama_4_scaling_beta"], rope["original_max_position_embeddings"])
    return replace(_mistral(config, length), score_growth=growth)


def _gpt_oss(config: Any, length: int) -> ModelSpec:
    count, active = config.num_local_experts, config.num_experts_per_tok
    return replace(
        _llama(config, length),
        windows=_windows(config),
        sinks=True,
        activation=Activation(slope=getattr(config, "swiglu_alpha", 1.702), limit=config.swiglu_limit, shift=1.0),
        experts=ExpertsSpec(count, active, config.intermediate_size, True, has_bias=True, interleaved=True),
        names=Names(router="router"),
    )


def _gemma(config: Any, sliding: Any, full: Any, length: int) -> ModelSpec:
    """`sliding` and `full` are the config as each kind of layer sees it."""
    return replace(
        _common(sliding, _rope(full, length, "full_attention"), config.hidden_activation),
        qk_norm=True,
        windows=_windows(config),
        window_rope=_rope(sliding, length, "sliding_attention"),
        embedding_scale=config.hidden_size**0.5,
        logit_cap=config.final_logit_softcapping,
        names=Names(
            attention_norms=("input_layernorm", "post_attention_layernorm"),
            mlp_norms=("pre_feedforward_layernorm", "post_feedforward_layernorm"),
        ),
    )


def _gemma3(config: Any, length: int) -> ModelSpec:
    _refuse(config, "attn_logit_softcapping", "use_bidirectional_attention")
    spec = _gemma(config, config, config, length)
    return replace(spec, attention_scale=config.query_pre_attn_scalar**-0.5, norm="rms_from_one")


def _gemma4(config: Any, length: int) -> ModelSpec:
    kinds = config.layer_types
    if config.use_bidirectional_attention == "all":
        _refuse(config, "use_bidirectional_attention")
    if set(kinds[: len(kinds) - config.num_kv_shared_layers]) != set(kinds):
        raise ConfigError(f"{config.model_type} needs a layer with KV of its own for each kind of layer that shares")
    full = config.per_layer_config["full_attention"]
    sliding = config.per_layer_config["sliding_attention"] if "sliding_attention" in kinds else full
    experts = None
    if getattr(config, "enable_moe_block", False):
        experts = ExpertsSpec(
            config.num_experts, config.top_k_experts, config.moe_intermediate_size, True, beside_mlp=True
        )
    return replace(
        _gemma(config, sliding, full, length),
        attention_scale=1.0,
        value_norm=True,
        full_heads=(full.num_key_value_heads, full.head_dim),
        full_keys_as_values=config.attention_k_eq_v,
        shared_kv_layers=config.num_kv_shared_layers,
        shared_mlp_size=2 * config.intermediate_size if config.use_double_wide_mlp else None,
        layer_input_size=getattr(config, "hidden_size_per_layer_input", None) or 0,
        layer_scales=True,
        experts=experts,
    )


def _gpt2(config: Any, _length: int) -> ModelSpec:
    _refuse(config, "scale_attn_by_inverse_layer_idx", "add_cross_attention")
    return ModelSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.n_embd,
        mlp_size=config.n_inner or 4 * config.n_embd,
        layers=config.n_layer,
        heads=config.n_head,
        kv_heads=config.n_head,
        head_dim=config.n_embd // config.n_head,
        norm_epsilon=config.layer_norm_epsilon,
        rope=Rope((0.0,)),  # turns nothing
        tied_embeddings=config.tie_word_embeddings,
        qkv_bias=True,
        attention_output_bias=True,
        mlp_bias=True,
        attention_scale=None if config.scale_attn_weights else 1.0,
        learned_positions=config.n_positions,
        norm="layer",
        activation=_activation(config.activation_function, gated=False),
        names=Names(
            root="transformer",
            embedding="wte",
            positions="wpe",
            layers="h",
            final_norm="ln_f",
            attention_norms=("ln_1",),
            mlp_norms=("ln_2",),
            attention="attn",
            qkv=("c_attn",),
            attention_output="c_proj",
            mlp_inputs=("c_fc",),
            mlp_output="c_proj",
            transposed=True,
        ),
    )


FAMILIES: dict[str, Family] = {
    "gemma3_text": _gemma3,
    "gemma4_text": _gemma4,
    "gemma4_unified_text": _gemma4,
    "gpt2": _gpt2,
    "gpt_oss": _gpt_oss,
    "llama": _llama,
    "ministral3": _ministral3,
    "mistral": _mistral,
    "mixtral": _mixtral,
    "phi3": _phi3,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen3_5_moe_text": _qwen3_5_moe,
    "qwen3_5_text": _qwen3_5,
    "qwen3_moe": _qwen3_moe,
}
# Their `text_config` has one of the types above.
MULTIMODAL = ("gemma3", "gemma4", "gemma4_unified", "mistral3", "qwen3_5", "qwen3_5_moe")


def family(model_type: str | None) -> Family:
    if model_type not in FAMILIES:
        supported = ", ".join(sorted([*FAMILIES, *MULTIMODAL]))
        raise ConfigError(f"the architecture {model_type!r} is not supported; these are: {supported}")
    return FAMILIES[model_type]


def _common(config: Any, rope: Rope, activation: str) -> ModelSpec:
    attention_bias = getattr(config, "attention_bias", False)
    return ModelSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=getattr(config, "intermediate_size", 0),
        layers=config.num_hidden_layers,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=_head_dim(config),
        norm_epsilon=config.rms_norm_eps,
        rope=rope,
        tied_embeddings=config.tie_word_embeddings,
        qkv_bias=attention_bias,
        attention_output_bias=attention_bias,
        activation=_activation(activation, gated=True),
    )


def _head_dim(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _windows(config: Any) -> tuple[int | None, ...]:
    windows = tuple(config.sliding_window if kind == "sliding_attention" else None for kind in config.layer_types)
    return windows if any(windows) else ()


def _activation(name: str, gated: bool) -> Activation:
    if name not in _ACTIVATIONS:
        raise ConfigError(f"the activation {name!r} is not supported; these are: {', '.join(_ACTIVATIONS)}")
    return Activation(_ACTIVATIONS[name], gated)


def _refuse(config: Any, *settings: str) -> None:
    for setting in settings:
        if getattr(config, setting, None):
            raise ConfigError(f"{config.model_type} with {setting} is not supported")


def _rope(config: Any, length: int, layer_type: str | None = None) -> Rope:
    parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    kind = parameters["rope_type"]
    if kind == "default":
        turning = int(_head_dim(config) * parameters.get("partial_rotary_factor", 1.0))
        exponents = torch.arange(0, turning, 2, dtype=torch.float32) / turning
        return Rope(tuple((1.0 / parameters["rope_theta"] ** exponents).tolist()))
    if kind not in _ROPE_SCALINGS:
        raise ConfigError(f"RoPE scaling {kind!r} is not supported; these are: {', '.join(_ROPE_SCALINGS)}")
    frequencies, magnitude = ROPE_INIT_FUNCTIONS[kind](config, seq_len=length, layer_type=layer_type)
    return Rope(tuple(frequencies.tolist()), float(magnitude))
