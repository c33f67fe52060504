"""Records traffic in Mooncake's format, for `hicache plan`: times, lengths and keyed hashes, and no text."""

import hmac
import json
import logging
import os
import secrets
import threading
from concurrent.futures import wait
from pathlib import Path
from typing import Self

from hicache.errors import ConfigError
from hicache.radix.keys import Namespace, page_key, page_keys
from hicache.workers import Workers

logger = logging.getLogger(__name__)

_ID_BYTES = 6  # any JSON reader holds such a number exactly
_MAX_QUEUED = 1024
_CLOSE_S = 5.0


class TraceFile:
    """Without the key, which lies beside the file, nobody can test a guess at a prompt against it."""

    def __init__(self, path: Path, block_tokens: int) -> None:
        self._path, self._block_tokens = path.expanduser(), block_tokens
        try:
            self._key = _lasting_key(Path(f"{self._path}.key"))
            # One unbuffered append for each line lets several servers share the file.
            self._file = open(self._path, "ab", buffering=0, opener=_open_private)  # noqa: SIM115
        except OSError as error:
            raise ConfigError(f"cannot write the trace {error.filename}: {error.strerror}") from error
        self._writer = Workers(1, "hicache-trace")
        self._room = threading.Semaphore(_MAX_QUEUED)
        self._lost = 0

    def add(self, time_s: float, namespace: Namespace, prompt: list[int], reply: list[int]) -> None:
        """Never waits for the disk."""
        if self._room.acquire(blocking=False):
            self._writer.submit(self._write, time_s, namespace, prompt, reply)
        else:
            self._note_loss("the disk is too slow")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        wait([self._writer.submit(self._file.close)], _CLOSE_S)
        self._writer.shutdown()

    def _write(self, time_s: float, namespace: Namespace, prompt: list[int], reply: list[int]) -> None:
        size, root = self._block_tokens, hmac.digest(self._key, namespace.root, "sha256")
        keys = [root, *page_keys(root, prompt + reply[:-1], size)]  # the last token is never computed
        whole, left_over = divmod(len(prompt), size)
        unfinished = [page_key(keys[whole], prompt[whole * size :])] if left_over else []
        line = {
            "timestamp": round(time_s * 1e3),
            "input_length": len(prompt),
            "output_length": len(reply),
            "block_size": size,
            "hash_ids": _ids(keys[1 : whole + 1] + unfinished),
            "reply_hash_ids": _ids(keys[whole + 1 :]),
        }
        data = json.dumps(line, separators=(",", ":")).encode() + b"\n"
        try:
            if (written := self._file.write(data)) < len(data):
                self._file.truncate(self._file.tell() - written)  # half a line would spoil the next
                self._note_loss("the disk is full")
        except OSError as error:
            self._note_loss(str(error.strerror))
        finally:
            self._room.release()

    def _note_loss(self, reason: str) -> None:
        self._lost += 1
        if self._lost.bit_count() == 1:  # ever more rarely
            logger.warning("%d requests are missing from %s: %s", self._lost, self._path, reason)


def _ids(keys: list[bytes]) -> list[int]:
    return [int.from_bytes(key[:_ID_BYTES]) for key in keys]


def _open_private(path: str | Path, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _lasting_key(path: Path) -> bytes:
    """The same after a restart, so that ids go on matching. If two servers add one at once, the first counts."""
    with open(path, "a+b", buffering=0, opener=_open_private) as file:
        key = secrets.token_hex(32).encode()
        if file.tell() < len(key):
            file.write(key)
        file.seek(0)
        return file.read(len(key))
