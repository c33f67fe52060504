"""A model's folder, local or from the Hugging Face hub, and the settings in it."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub import errors, snapshot_download

from hicache.errors import ConfigError

TOKENIZER_FILES = ["*.json", "*.txt", "*.model", "*.jinja"]
MODEL_FILES = [*TOKENIZER_FILES, "model*.safetensors"]


def find_folder(name: str, revision: str | None, patterns: list[str]) -> Path:
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise ConfigError(f"{name} is a file; give the folder that holds config.json and the safetensors files")
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except errors.GatedRepoError as error:
        raise ConfigError(f"{name} is gated: accept its licence on huggingface.co and set HF_TOKEN") from error
    except (OSError, errors.HFValidationError) as error:
        reason = str(error).strip().splitlines()[0]
        raise ConfigError(f"{name} is not a folder, and could not be fetched from the hub: {reason}") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise ConfigError(f"{path} does not hold a JSON object")
    return content
