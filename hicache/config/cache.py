"""The tiers and their policies."""

import re
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import ByteSize, Field, SecretStr, field_validator, model_validator

from hicache.config.events import KvEventsConfig
from hicache.config.fields import Duration, Group, setting

_STORAGE = re.compile(r"none|(?P<local>file|lmdb)?(?:(?(local),)(?P<url>[a-z][a-z0-9+.-]*://\S+))?")


class CacheConfig(Group):
    device_cache_size: ByteSize | None = setting(
        None, "The device pool, such as 512MB or 4GiB. Default: the GPU's free memory, or a quarter of free RAM."
    )
    host_cache_size: ByteSize | None = setting(
        None, "The host pool. Default: a quarter of free RAM with a GPU, otherwise none."
    )
    hicache_size: Annotated[float, Field(ge=0)] | None = setting(None, "The host pool in GB.")
    hicache_ratio: Annotated[float, Field(ge=0)] | None = setting(
        None, "The host pool as a multiple of the device pool."
    )
    storage: SecretStr = setting(  # a URL may hold a password
        SecretStr("file"),
        "file, lmdb, none, a shared store (valkey://, redis://, s3://), or one in front of the other: file,URL.",
        *("storage", "hicache_storage_backend"),
    )
    storage_dir: Path | None = setting(None, "Where the store lives. Default: the user's cache folder.")
    storage_size: ByteSize | None = setting(
        None, "The directory's budget. Default: the last one given, or a fifth of the free space up to 50GB."
    )
    storage_ttl: Duration | None = setting(
        None, "Delete stored pages that go unused for this long: 3600, 90m, 12h, 7d."
    )
    storage_write_budget: ByteSize = setting(ByteSize(500 * 10**9), "The most bytes to write to storage in a day.")
    prefetch_policy: Literal["auto", "best_effort", "wait_complete", "timeout"] = setting(
        "auto", "How long a request waits for storage.", "prefetch_policy", "hicache_storage_prefetch_policy"
    )
    write_policy: Literal["write_through", "write_through_selective", "write_back"] = setting(
        "write_through",
        "Copy pages to the lower tiers as they are computed, on their second use, or as they leave the device.",
        *("write_policy", "hicache_write_policy"),
    )
    eviction_policy: Literal["auto", "lru", "lfu"] = setting(
        "auto", "Which pages go first; auto learns from the traffic.", "eviction_policy", "radix_eviction_policy"
    )
    kv_cache_dtype: Literal["auto", "int8"] = setting("auto", "auto is 16 bits; int8 about halves every tier's bytes.")
    page_size: Annotated[int, Field(gt=0, le=1024, multiple_of=16)] = setting(16, "Tokens in a page.")
    no_prefix_cache: bool = setting(False, "Compute every prompt in full.", "no_prefix_cache", "disable_radix_cache")
    kv_events_config: KvEventsConfig | None = setting(
        None, 'Tell a router what is cached, tokens included, as vLLM does: {"endpoint": "tcp://*:5557"}.'
    )

    @field_validator("storage")
    @classmethod
    def _names_stores(cls, storage: SecretStr) -> SecretStr:
        if not storage or not (match := _STORAGE.fullmatch(storage.get_secret_value())):
            raise ValueError("give file, lmdb, none, a URL, or file,URL")
        try:  # the parser's own message would quote the URL
            parts = urlsplit(match["url"] or "")
            is_clear = parts.port != 0 and "@" not in parts.path + parts.query + parts.fragment
        except ValueError:
            is_clear = False
        if not is_clear:
            raise ValueError("the URL is not valid; in credentials, write / ? # [ ] as %2F %3F %23 %5B %5D")
        return storage

    @model_validator(mode="after")
    def _one_host_size(self) -> "CacheConfig":
        if sum(size is not None for size in (self.host_cache_size, self.hicache_size, self.hicache_ratio)) > 1:
            raise ValueError("give only one of host_cache_size, hicache_size and hicache_ratio")
        return self

    def stores(self) -> tuple[str | None, str | None]:
        """The kind of the local store, and the URL of the shared one."""
        match = _STORAGE.fullmatch(self.storage.get_secret_value())
        assert match is not None
        return match["local"], match["url"]

    def host_bytes(self, device_bytes: int) -> int | None:
        if self.hicache_size is not None:
            return int(self.hicache_size * 1e9)
        return self.host_cache_size if self.hicache_ratio is None else int(self.hicache_ratio * device_bytes)
