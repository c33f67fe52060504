"""Page keys: a chain of hashes whose root covers all that shaped the KV."""

import hashlib
import json
import struct
from collections.abc import Sequence
from dataclasses import dataclass

KEY_BYTES = 32
TENANT_BYTES = 16


@dataclass(frozen=True)
class Namespace:
    """Requests share pages only within one namespace."""

    root: bytes
    tenant: bytes  # opaque

    @staticmethod
    def derive(model_identity: str, tenant: str = "", salt: str = "") -> "Namespace":
        return Namespace(_digest("root", model_identity, tenant, salt), _digest("tenant", tenant)[:TENANT_BYTES])


def page_key(parent: bytes, tokens: Sequence[int]) -> bytes:
    return hashlib.sha256(parent + struct.pack(f"<{len(tokens)}I", *tokens)).digest()


def page_keys(parent: bytes, tokens: Sequence[int], page_size: int) -> list[bytes]:
    """The keys of the whole pages in `tokens`, which continue the page `parent`."""
    keys = [parent]
    for end in range(page_size, len(tokens) + 1, page_size):
        keys.append(page_key(keys[-1], tokens[end - page_size : end]))
    return keys[1:]


def _digest(*fields: str) -> bytes:
    return hashlib.sha256(json.dumps(fields).encode()).digest()
