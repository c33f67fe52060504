"""From a model's name to its settings and the source of its weights."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hicache.errors import ConfigError
from hicache.loader.folder import TOKENIZER_FILES, find_folder, read_json, shards
from hicache.loader.gguf import config as gguf_config
from hicache.loader.gguf.file import GgufModel, find_gguf
from hicache.loader.gguf.tensors import open_gguf
from hicache.loader.gguf.tokenizer import gguf_tokenizer
from hicache.loader.source import Source
from hicache.loader.sources.pytorch import open_pytorch
from hicache.loader.sources.safetensors import Strategy, open_safetensors

# The files of each format, in the order in which `auto` looks for them.
_PATTERNS = {
    "safetensors": "model*.safetensors",
    "pt": "pytorch_model*.bin",
}


@dataclass(frozen=True)
class ModelFiles:
    folder: Path
    settings: dict[str, Any]  # as in config.json
    generation: dict[str, Any]  # as in generation_config.json
    open: Callable[[], Source]
    tokenizer: Callable[[], Any] | None = None  # where it is not in the folder


def find_model(name: str, revision: str | None, load_format: str, strategy: Strategy | None) -> ModelFiles:
    if load_format in ("auto", "gguf", "dummy") and (path := find_gguf(name, revision, load_format == "gguf")):
        model = GgufModel(path)
        settings, generation = gguf_config.settings(model), gguf_config.generation(model)
        return ModelFiles(path.parent, settings, generation, lambda: open_gguf(model), lambda: gguf_tokenizer(model))
    folder = find_folder(name, revision, TOKENIZER_FILES)
    return _from_folder(folder, functools.partial(_open, name, revision, load_format, strategy))


def _from_folder(folder: Path, open_source: Callable[[], Source]) -> ModelFiles:
    def optional(name: str) -> dict[str, Any]:
        return read_json(folder / name) if (folder / name).exists() else {}

    return ModelFiles(folder, read_json(folder / "config.json"), optional("generation_config.json"), open_source)


def _open(name: str, revision: str | None, load_format: str, strategy: Strategy | None) -> Source:
    """The weights are fetched only now, once the config is known to be good."""
    formats = list(_PATTERNS) if load_format == "auto" else [load_format]
    for kind in formats:
        folder = find_folder(name, revision, [_PATTERNS[kind]])
        if any(folder.glob(_PATTERNS[kind])):
            break
    else:
        raise ConfigError(f"the weights are missing: {name} has no {' or '.join(_PATTERNS[kind] for kind in formats)}")
    if kind == "pt":
        return open_pytorch(shards(folder / "pytorch_model.bin"))
    return open_safetensors(shards(folder / "model.safetensors"), strategy)
