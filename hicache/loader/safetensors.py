"""Named tensors from memory-mapped safetensors files."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from hicache.errors import ConfigError
from hicache.loader.digests import FileDigests, combine
from hicache.loader.folder import read_json

_FLOAT_TYPES = (torch.bfloat16, torch.float16, torch.float32)


class SafetensorsSource:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
        if single.exists() or not index.exists():
            paths = [single]
        else:
            paths = [folder / name for name in sorted(set(read_json(index).get("weight_map", {}).values()))]
        self._shards = [_Shard(path) for path in paths]
        self._shard_of = {name: shard for shard in self._shards for name in shard.names}
        self._digests: dict[str, str] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._shard_of

    def read(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        if name not in self._shard_of:
            raise ConfigError(f"the checkpoint in {self._folder} lacks the tensor {name}")
        shard = self._shard_of[name]
        tensor: torch.Tensor = shard.file.get_tensor(name)
        if tensor.dtype not in _FLOAT_TYPES:
            raise ConfigError(f"{name} is {tensor.dtype}; quantised checkpoints are not supported")
        if tensor.shape != shape:
            raise ConfigError(f"{name} has the shape {list(tensor.shape)}, but config.json implies {list(shape)}")
        self._digests[name] = shard.digests.of(name, tensor)
        return tensor

    def finish(self) -> str:
        """The digest of all that was read."""
        for shard in self._shards:
            if shard.digests.file_changed:
                raise ConfigError(f"the weights in {self._folder} changed while they were being loaded")
            shard.digests.remember()
        return combine(self._digests)


class _Shard:
    def __init__(self, path: Path) -> None:
        try:
            self.digests = FileDigests(path)
            self.file: Any = safe_open(path, framework="pt")
        except FileNotFoundError as error:
            raise ConfigError(f"{path} is missing") from error
        except (OSError, SafetensorError) as error:
            raise ConfigError(f"{path} is not a whole safetensors file: {error}") from error
        self.names: list[str] = self.file.keys()
