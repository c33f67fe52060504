"""Opens the shared store that a URL names: one of ours, or one from another package."""

import logging
import os
from importlib.metadata import EntryPoint, entry_points
from urllib.parse import urlsplit

from hicache.errors import ConfigError
from hicache.tiers.stores.shared import SharedStore, SharedStoreError

logger = logging.getLogger(__name__)

PLUGIN_GROUP = "hicache.stores"
ALLOW_LIST_VARIABLE = "HICACHE_PLUGINS"

_VALKEY, _S3 = "valkey:ValkeyBlobs [valkey]", "s3:S3Blobs [s3]"  # with the extra that each needs
_OURS = {"valkey": _VALKEY, "valkeys": _VALKEY, "redis": _VALKEY, "rediss": _VALKEY, "s3": _S3}


def open_shared_store(url: str, ttl_s: float | None) -> SharedStore:
    """A server that does not answer yet is no error."""
    entry = _entry_point(urlsplit(url).scheme)
    try:
        connect = entry.load()
    except ImportError as error:
        advice = "".join(f"; install hicache with its [{extra}] extra" for extra in entry.extras)
        raise ConfigError(f"{entry.name}:// needs {error.name}{advice}") from None
    store = SharedStore(connect(url, ttl_s), url)
    try:
        store.check()
    except SharedStoreError as error:
        logger.warning("The shared store will be used once it answers: %s", error)
    except ConfigError:
        store.close()
        raise
    return store


def _entry_point(scheme: str) -> EntryPoint:
    if scheme in _OURS:
        return EntryPoint(scheme, f"{__package__}.{_OURS[scheme]}", PLUGIN_GROUP)
    plugins = entry_points(group=PLUGIN_GROUP)
    if scheme not in plugins.names:
        raise ConfigError(f"no store takes {scheme}://; there are {', '.join([*_OURS, *sorted(plugins.names)])}")
    if scheme not in map(str.strip, os.environ.get(ALLOW_LIST_VARIABLE, scheme).split(",")):
        raise ConfigError(f"the plug-in for {scheme}:// is not in {ALLOW_LIST_VARIABLE}")
    return plugins[scheme]
