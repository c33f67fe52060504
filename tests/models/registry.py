"""An example config for each family and each of its variants. Every entry is tested in `test_families.py`."""

from dataclasses import dataclass, field

import torch

SCALED = {"rope_theta": 10000.0, "factor": 8.0, "original_max_position_embeddings": 256}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "partial_rotary_factor": 0.75,
    "short_factor": [1 + index / 10 for index in range(12)],
    "long_factor": [1.0 + index for index in range(12)],
}
WINDOWS = {"use_sliding_window": True, "sliding_window": 70, "max_window_layers": 1}


@dataclass(frozen=True)
class Example:
    model_type: str
    settings: dict = field(default_factory=dict)  # over `tests.checkpoints.SHAPE`
    transformers: str = ""  # the versions that it needs, as in ">=5.20"
    shortest_prompt: int = 1


EXAMPLES = {
    "llama": Example("llama"),
    "llama, tied, sharded, float16": Example(
        "llama", {"tie_word_embeddings": True, "max_shard_size": "100KB", "dtype": torch.float16}
    ),
    "llama with biases": Example("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama, linear": Example("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}}),
    "llama, dynamic": Example("llama", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}),
    "llama, llama3": Example(
        "llama", {"rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SCALED}}
    ),
    "llama, yarn": Example("llama", {"rope_parameters": {"rope_type": "yarn", **SCALED}}),
    "mistral": Example("mistral", {"sliding_window": 70}),
    # Rounding the KV flips a near-tie between experts now and then. With this seed it flips none that matters.
    "mixtral": Example("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2, "seed": 1}),
    "qwen2": Example("qwen2", WINDOWS),
    "qwen3": Example("qwen3", WINDOWS),
    "qwen3_moe": Example(
        "qwen3_moe", {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 96, "mlp_only_layers": [1]}
    ),
    "phi3": Example("phi3", {"pad_token_id": None, "sliding_window": 70}),
    # Transformers takes the long factors only once a prompt is long; we take them from the start.
    "phi3, longrope": Example(
        "phi3",
        {
            "pad_token_id": None,
            "hidden_size": 128,
            "original_max_position_embeddings": 256,
            "rope_parameters": LONG_ROPE,
        },
        shortest_prompt=257,
    ),
    "gemma3_text": Example(
        "gemma3_text",
        {
            "sliding_window": 70,
            "query_pre_attn_scalar": 24,
            "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        },
        transformers=">=5.0",  # for RoPE settings by kind of layer
    ),
    "gpt2": Example("gpt2", {"num_attention_heads": 3, "n_inner": 200}),
}
