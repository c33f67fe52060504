"""A local store's header: its format, and the budget that all who use it share."""

import json
import os
import threading
from pathlib import Path
from typing import Any

from hicache.errors import ConfigError

FORMAT_VERSION = 1


class Header:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "header.json"
        if (version := self._read().get("format", FORMAT_VERSION)) != FORMAT_VERSION:
            raise ConfigError(
                f"{folder} holds a store of format {version}, and this release reads format "
                f"{FORMAT_VERSION}: upgrade hicache or choose another --storage-dir"
            )

    def capacity_bytes(self) -> int | None:
        capacity = self._read().get("capacity_bytes")
        return capacity if isinstance(capacity, int) else None

    def write(self, capacity_bytes: int | None) -> None:
        """None keeps the budget that is there."""
        content = {"format": FORMAT_VERSION, "capacity_bytes": capacity_bytes or self.capacity_bytes()}
        if content != self._read():
            draft = self._path.with_suffix(f".{os.getpid()}-{threading.get_ident()}")
            draft.write_text(json.dumps(content) + "\n")
            draft.replace(self._path)

    def _read(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self._path.read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            return {}
