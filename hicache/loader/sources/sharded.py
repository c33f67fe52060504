"""Sharded state: exactly the tensors that a server reads, in parts of even size, beside the model's settings."""

import re
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from hicache.errors import ConfigError

PATTERN = "model-rank-*-part-*.safetensors"


def part_paths(folder: Path) -> list[Path]:
    found = [re.fullmatch(r"model-rank-(\d+)-part-(\d+)\.safetensors", path.name) for path in folder.glob(PATTERN)]
    if any(not match or match[1] != "0" for match in found):
        raise ConfigError(f"{folder} holds the state of several tensor-parallel ranks, which is not supported")
    return [_part(folder, index) for index in range(1 + max(int(match[2]) for match in found if match))]


def save_sharded(
    tensors: Mapping[str, torch.Tensor], save_settings: Callable[[Path], None], folder: Path, part_bytes: int
) -> None:
    """The folder appears whole or not at all."""
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".hicache-") as scratch:
            (draft := Path(scratch) / "model").mkdir()
            save_settings(draft)
            part: dict[str, torch.Tensor] = {}
            index = size_bytes = 0
            for name, tensor in tensors.items():
                if part and size_bytes + tensor.nbytes > part_bytes:
                    save_file(part, _part(draft, index))
                    part, index, size_bytes = {}, index + 1, 0
                part[name], size_bytes = tensor, size_bytes + tensor.nbytes
            save_file(part, _part(draft, index))
            draft.replace(folder)
    except (OSError, SafetensorError) as error:
        raise ConfigError(f"cannot write {folder}: {error}") from error


def _part(folder: Path, index: int) -> Path:
    return folder / f"model-rank-0-part-{index}.safetensors"
