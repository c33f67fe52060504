"""A GGUF model's tensors, under the names and in the row order of its Transformers checkpoint."""

import functools
import math
import re
from dataclasses import replace

import gguf
import torch

from hicache.errors import ConfigError
from hicache.loader.encodings.ggml import COMPACT_TYPES
from hicache.loader.folder import reading
from hicache.loader.gguf.file import GgufModel, StoredTensor
from hicache.loader.source import Reader, Source

_FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_CHUNK_WEIGHTS = 1 << 20

_LLAMA = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "blk": "model.layers",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
_MODULE_NAMES = {
    "llama": _LLAMA
    | {
        "ffn_gate_inp": "block_sparse_moe.gate",
        "ffn_gate_exps": "block_sparse_moe.experts.{}.w1",
        "ffn_up_exps": "block_sparse_moe.experts.{}.w3",
        "ffn_down_exps": "block_sparse_moe.experts.{}.w2",
    },
    "qwen2": _LLAMA,
    "qwen3": _LLAMA,
    "qwen3moe": _LLAMA
    | {
        "ffn_gate_inp": "mlp.gate",
        "ffn_gate_exps": "mlp.experts.{}.gate_proj",
        "ffn_up_exps": "mlp.experts.{}.up_proj",
        "ffn_down_exps": "mlp.experts.{}.down_proj",
    },
    "phi3": _LLAMA | {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
    "gemma3": _LLAMA
    | {
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    },
    "gpt2": {
        "token_embd": "transformer.wte",
        "position_embd": "transformer.wpe",
        "output_norm": "transformer.ln_f",
        "output": "lm_head",
        "blk": "transformer.h",
        "attn_norm": "ln_1",
        "attn_qkv": "attn.c_attn",
        "attn_output": "attn.c_proj",
        "ffn_norm": "ln_2",
        "ffn_up": "mlp.c_fc",
        "ffn_down": "mlp.c_proj",
    },
}


def open_gguf(model: GgufModel) -> Source:
    names, readers = _MODULE_NAMES[model.architecture], dict[str, Reader]()
    for name, stored in model.tensors.items():
        if name.startswith("rope_"):  # these are settings
            continue
        match = re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)", name)
        if not match or match[2] not in names:
            raise ConfigError(f"{model.paths[0]} holds {name}, which a {model.architecture} model has no use for here")
        layer, module, key = match.groups()
        key = stored.kind.name if stored.kind.name in COMPACT_TYPES else key
        target = (f"{names['blk']}.{layer}." if layer else "") + f"{names[module]}.{key}"
        if len(stored.shape) == 3:
            expert = replace(stored, shape=stored.shape[1:])
            for index in range(stored.shape[0]):
                own = replace(expert, start=stored.start + index * expert.size_bytes)
                readers[target.format(index)] = functools.partial(read_tensor, own)
        else:
            readers[target] = functools.partial(_undo_conversion, model, name, stored)
    return Source(readers, model.paths)


def read_tensor(stored: StoredTensor) -> torch.Tensor:
    """Floats, or the bytes of a type that stays compact. The other types are widened to float16."""
    data = stored.read()
    if stored.kind.name in COMPACT_TYPES:
        return torch.from_numpy(data)
    if stored.kind.name in _FLOAT_TYPES:
        return torch.from_numpy(data).view(_FLOAT_TYPES[stored.kind.name])
    widened, step = torch.empty(stored.shape, dtype=torch.float16), math.ceil(_CHUNK_WEIGHTS / stored.shape[-1])
    try:
        for start in range(0, len(data), step):
            widened[start : start + step] = torch.from_numpy(gguf.dequantize(data[start : start + step], stored.kind))
    except NotImplementedError as error:
        raise ConfigError(
            f"{stored.path} holds {stored.kind.name} tensors, which the gguf package cannot decode"
        ) from error
    return widened


def _undo_conversion(model: GgufModel, name: str, stored: StoredTensor) -> torch.Tensor:
    tensor, architecture = read_tensor(stored), model.architecture
    if architecture == "llama" and (match := re.search(r"\.attn_([qk])\.", name)):
        # llama.cpp turns neighbouring dimensions, where Transformers turns the two halves of a head.
        heads = model.require("llama.attention.head_count")
        heads = model.metadata.get("llama.attention.head_count_kv", heads) if match[1] == "k" else heads
        with reading(stored.path, "GGUF"):
            return tensor.unflatten(0, (heads, -1, 2)).transpose(1, 2).flatten(0, 2)
    if architecture == "gemma3" and name.endswith("norm.weight"):
        return tensor.float() - 1
    if architecture == "gpt2" and name.startswith("blk.") and tensor.is_floating_point():
        return tensor.t()
    return tensor
