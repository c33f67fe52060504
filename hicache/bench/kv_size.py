"""What `hicache plan` needs of a model: the size of its KV, and its tokens. No weights are fetched."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from hicache.engine.tokenizer import Tokenizer
from hicache.errors import ConfigError
from hicache.layout import PageLayout
from hicache.loader.folder import TOKENIZER_FILES, find_folder, read_json
from hicache.models.shapes import SHAPES

_ANY_LENGTH = 1 << 40
_UNSIZED_ATTENTION = {
    "kv_lora_rank": "latent attention",
    "linear_num_value_heads": "linear attention",
    "num_kv_shared_layers": "layers that share KV",
    "global_head_dim": "heads of two sizes",
}


def bytes_per_token(model: str, page_size: int, kv_cache_dtype: str) -> float:
    """`model` may also be a config.json. Any decoder with plain attention will do, served here or not."""
    if model in SHAPES:
        config = SHAPES[model]
    else:
        config = read_json(
            Path(model) if Path(model).is_file() else find_folder(model, None, ["config.json"]) / "config.json"
        )
    config = config.get("text_config") or config
    for key, kind in _UNSIZED_ATTENTION.items():
        if config.get(key):
            raise ConfigError(f"{model} has {kind}, whose cache cannot be sized here; give --capacity in tokens")
    try:
        heads = config["num_attention_heads"]
        head_dim = config.get("head_dim") or config["hidden_size"] // heads
        dtype = torch.int8 if kv_cache_dtype == "int8" else torch.float16
        layout = PageLayout(
            config["num_hidden_layers"], config.get("num_key_value_heads") or heads, head_dim, page_size, dtype
        )
    except KeyError as error:
        raise ConfigError(f"the config of {model} has no {error.args[0]}") from None
    return layout.page_bytes / page_size


def tokenizer_of(model: str) -> Callable[[dict[str, Any]], list[int]] | None:
    """From a request's body to its tokens. None if only the model's config is known."""
    if model in SHAPES or Path(model).is_file():
        return None
    folder = find_folder(model, None, TOKENIZER_FILES)
    if not any(folder.glob("tokenizer*")):
        return None
    tokenizer = Tokenizer.load(folder)

    def tokenize(body: dict[str, Any]) -> list[int]:
        if "messages" not in body:
            return tokenizer.encode(body["prompt"], _ANY_LENGTH)
        return tokenizer.encode_chat(
            [message | {"content": _text(message)} for message in body["messages"]], _ANY_LENGTH
        )

    return tokenize


def _text(message: dict[str, Any]) -> str:
    content = message.get("content") or ""
    return "\n".join(part.get("text", "") for part in content) if isinstance(content, list) else content
