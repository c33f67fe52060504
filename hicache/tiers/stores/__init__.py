"""Places that keep pages across restarts."""

from hicache.tiers.stores.file import FileStore
from hicache.tiers.stores.lmdb import LmdbStore
from hicache.tiers.stores.local import LocalStore

__all__ = ["LOCAL_STORES", "FileStore", "LmdbStore", "LocalStore"]

LOCAL_STORES: dict[str, type[LocalStore]] = {"file": FileStore, "lmdb": LmdbStore}
