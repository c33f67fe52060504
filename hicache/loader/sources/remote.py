"""Another running hicache. Its manifest holds the model's settings and a digest of each tensor."""

import base64
import functools
import http.client
import json
import tempfile
import urllib.error
import urllib.request
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import safetensors.torch
import torch

from hicache.errors import ConfigError
from hicache.loader.digests import tensor_digest
from hicache.loader.source import Source

PATH = "/weights"

_TIMEOUT_S = 300


def manifest(save_settings: Callable[[Path], None], digests: Mapping[str, str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(prefix="hicache-") as scratch:
        save_settings(Path(scratch))
        files = [path for path in Path(scratch).iterdir() if path.is_file()]
        return {
            "files": {path.name: base64.b64encode(path.read_bytes()).decode() for path in files},
            "tensors": digests,
        }


def open_remote(url: str, key: str | None, folder: Path) -> Source:
    """Writes the settings to `folder`. Tensors are fetched as they are read."""
    fetch = functools.partial(_fetch, url.rstrip("/") + PATH, key)

    def read(name: str, digest: str) -> torch.Tensor:
        try:
            tensor = safetensors.torch.load(fetch(f"/{quote(name, safe='')}"))[name]
        except (safetensors.SafetensorError, KeyError) as error:
            raise ConfigError(f"{url} did not send the tensor {name}") from error
        if tensor_digest(tensor) != digest:
            raise ConfigError(f"the weights of {url} changed while they were being loaded")
        return tensor

    body = fetch("")
    try:
        content = json.loads(body)
        for name, data in content["files"].items():
            (folder / Path(name).name).write_bytes(base64.b64decode(data))
        return Source({name: functools.partial(read, name, digest) for name, digest in content["tensors"].items()})
    except (AttributeError, KeyError, OSError, TypeError, ValueError) as error:
        raise ConfigError(f"{url} did not answer as a hicache server does: {error!r}") from error


def _fetch(base: str, key: str | None, path: str) -> bytes:
    try:
        request = urllib.request.Request(base + path)
        if key:
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        with urllib.request.urlopen(request, timeout=_TIMEOUT_S) as response:
            return response.read()
    except urllib.error.HTTPError as error:
        with error:
            said = " ".join(error.read(300).decode(errors="replace").split())
        advice = "give its admin key as --source-key" if error.code in (401, 403) else said
        raise ConfigError(f"{base}{path} answered {error.code}: {advice}") from error
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise ConfigError(f"cannot fetch {base}{path}: {error}") from error
