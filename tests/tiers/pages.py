"""Pages whose bytes follow from their keys, for testing stores."""

import numpy as np

from hicache.radix.keys import Namespace
from hicache.system import aligned_rows
from hicache.tiers.stores.protocol import Run, checksums

PAGE_BYTES = 256 << 10


def chain(tokens, root=bytes(32), tenant=bytes(16)):
    return Run.of_tokens(Namespace(root, tenant), list(tokens), 1)


def write(store, keys, start=0, page_bytes=PAGE_BYTES):
    data = aligned_rows(len(run := keys[start:]), page_bytes)
    for row, key in zip(data, run, strict=True):
        row[:] = np.frombuffer(key * (page_bytes // 32), np.uint8)
    return store.write(run, data, [checksums(key, row, 2) for key, row in zip(run, data, strict=True)])


def write_each(store, keys):
    """A page at a time, as a long prompt arrives. Returns how many were stored."""
    return sum(write(store, keys[: place + 1], place) for place in range(len(keys)))


def read(store, keys, page_bytes=PAGE_BYTES):
    """How many of the leading pages come back, each checked."""
    out = aligned_rows(len(keys), page_bytes)
    found = store.read(keys, out)
    for key, row, sums in zip(keys, out, found, strict=False):
        assert sums == checksums(key, row, 2)
        assert row.tobytes() == key * (page_bytes // 32)
    return len(found)
