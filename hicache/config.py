"""Settings. Each field is a flag of `hicache serve`, a HICACHE_* variable and a keyword of `Engine`."""

import difflib
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic.fields import FieldInfo

from hicache.errors import ConfigError, describe_invalid


def _setting(default: Any, description: str, *names: str) -> Any:
    """`names` lists ours and then those that SGLang or vLLM use, where they differ."""
    return Field(default, description=description, validation_alias=AliasChoices(*names) if names else None)


def _to_seconds(value: Any) -> Any:
    unit_s = {"s": 1, "m": 60, "h": 3600, "d": 86400}.get(value[-1:]) if isinstance(value, str) else None
    return float(value[:-1]) * unit_s if unit_s else value


Duration = Annotated[float, BeforeValidator(_to_seconds), Field(gt=0, le=1e9)]


class _Group(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class ModelConfig(_Group):
    model: str = _setting(..., "A Hugging Face id or a folder.", "model", "model_path")
    revision: str | None = _setting(None, "The branch, tag or commit of a hub model.")
    tokenizer: str | None = _setting(None, "A hub id or folder to take the tokenizer from.")
    chat_template: str | None = _setting(None, "A Jinja file, or the template itself, to use instead of the model's.")
    served_model_name: str | None = _setting(None, "The model's name in the API. Default: as given.")
    max_model_len: PositiveInt | None = _setting(
        None, "The most tokens in a prompt and its reply. Default: the model's limit, or what the device pool holds."
    )
    load_format: Literal["auto", "safetensors", "dummy"] = _setting(
        "auto", "dummy makes up the weights; the model may then also be Llama-3.1-8B or Qwen3-0.6B."
    )
    device: Literal["auto", "cpu", "cuda"] = _setting("auto", "Where the model runs; auto prefers a GPU.")
    threads: PositiveInt | None = _setting(None, "CPU threads. Default: the cores allowed to the process.")


class CacheConfig(_Group):
    device_cache_size: ByteSize | None = _setting(
        None, "The device pool, such as 512MB or 4GiB. Default: the GPU's free memory, or a quarter of free RAM."
    )
    host_cache_size: ByteSize | None = _setting(
        None, "The host pool. Default: a quarter of free RAM with a GPU, otherwise none."
    )
    hicache_size: Annotated[float, Field(ge=0)] | None = _setting(None, "The host pool in GB.")
    hicache_ratio: Annotated[float, Field(ge=0)] | None = _setting(
        None, "The host pool as a multiple of the device pool."
    )
    storage: Literal["file", "lmdb", "none"] = _setting(
        "file", "The storage tier.", "storage", "hicache_storage_backend"
    )
    storage_dir: Path | None = _setting(None, "Where the store lives. Default: the user's cache folder.")
    storage_size: ByteSize | None = _setting(
        None, "The directory's budget. Default: the last one given, or a fifth of the free space up to 50GB."
    )
    storage_ttl: Duration | None = _setting(
        None, "Delete stored pages that go unused for this long: 3600, 90m, 12h, 7d."
    )
    storage_write_budget: ByteSize = _setting(ByteSize(500 * 10**9), "The most bytes to write to storage in a day.")
    prefetch_policy: Literal["auto", "best_effort", "wait_complete", "timeout"] = _setting(
        "auto", "How long a request waits for storage.", "prefetch_policy", "hicache_storage_prefetch_policy"
    )
    write_policy: Literal["write_through", "write_through_selective", "write_back"] = _setting(
        "write_through",
        "Copy pages to the lower tiers as they are computed, on their second use, or as they leave the device.",
        *("write_policy", "hicache_write_policy"),
    )
    eviction_policy: Literal["auto", "lru", "lfu"] = _setting(
        "auto", "Which pages go first; auto learns from the traffic.", "eviction_policy", "radix_eviction_policy"
    )
    kv_cache_dtype: Literal["auto", "int8"] = _setting("auto", "auto is 16 bits; int8 about halves every tier's bytes.")
    page_size: Annotated[int, Field(gt=0, le=1024, multiple_of=16)] = _setting(16, "Tokens in a page.")
    no_prefix_cache: bool = _setting(False, "Compute every prompt in full.", "no_prefix_cache", "disable_radix_cache")

    @model_validator(mode="after")
    def _one_host_size(self) -> "CacheConfig":
        if sum(size is not None for size in (self.host_cache_size, self.hicache_size, self.hicache_ratio)) > 1:
            raise ValueError("give only one of host_cache_size, hicache_size and hicache_ratio")
        return self

    def host_bytes(self, device_bytes: int) -> int | None:
        if self.hicache_size is not None:
            return int(self.hicache_size * 1e9)
        return self.host_cache_size if self.hicache_ratio is None else int(self.hicache_ratio * device_bytes)


class SchedulerConfig(_Group):
    max_num_seqs: PositiveInt | None = _setting(
        None, "The most requests that run at once. Default: 64, or 256 on a GPU."
    )
    max_num_batched_tokens: PositiveInt | None = _setting(
        None, "The most tokens in one step. Default: 512, or 8192 on a GPU."
    )
    max_queued_requests: PositiveInt = _setting(4096, "With this many requests open, the server answers 429.")
    watchdog_timeout: Duration = _setting(600, "Fail if one step takes longer than this many seconds.")
    crash_dump_folder: Path | None = _setting(None, "Where to write the scheduler's state if the engine fails.")
    trace_file: Path | None = _setting(None, "Append each request's time, lengths and keyed hashes, for hicache plan.")
    stats_interval: Duration = _setting(10, "Seconds between the log's lines of statistics, while busy.")


class ServerConfig(_Group):
    host: str = _setting("127.0.0.1", "The address to listen on.")
    port: Annotated[int, Field(ge=0, le=65535)] = _setting(8000, "The port to listen on.")
    api_key: list[str] = _setting([], "KEY or TENANT=KEY; may be repeated. Each tenant has a cache of its own.")
    admin_key: str | None = _setting(None, "The key for admin routes, which need one with API keys or beyond loopback.")
    max_body_size: ByteSize = _setting(ByteSize(32 << 20), "The largest request body.")
    startup_timeout: Duration = _setting(3600, "Exit if the server is not ready within this many seconds.")

    @field_validator("api_key", mode="before")
    @classmethod
    def _as_list(cls, keys: Any) -> Any:
        return [keys] if isinstance(keys, str) else keys

    @model_validator(mode="after")
    def _keys_are_usable(self) -> "ServerConfig":
        keys = [*self.tenants_by_key(), *([] if self.admin_key is None else [self.admin_key])]
        if not all(re.fullmatch("[!-~]+", key) for key in keys):
            raise ValueError("a key must be printable ASCII, with no spaces, and not empty")
        if len(self.tenants_by_key()) < len(set(self.api_key)):
            raise ValueError("one API key is given to two tenants")
        return self

    def tenants_by_key(self) -> dict[str, str]:
        """A bare key is a tenant of its own. Base64's padding does not make a key a name."""
        named = (re.fullmatch("([^=]+)=([^=].*)", entry) or entry for entry in self.api_key)
        return dict((entry, f"key={entry}") if isinstance(entry, str) else (entry[2], entry[1]) for entry in named)


class Config(_Group):
    model: ModelConfig
    cache: CacheConfig
    scheduler: SchedulerConfig
    server: ServerConfig

    @staticmethod
    def from_options(**options: Any) -> "Config":
        """Sort flat options into their groups. None means unset."""
        group_of = {name: group for group, _, names, _ in settings() for name in names}
        grouped: dict[str, dict[str, Any]] = {group: {} for group in Config.model_fields}
        for name, value in options.items():
            if name not in group_of:
                hints = "".join(f"; did you mean {hint}?" for hint in difflib.get_close_matches(name, group_of, 1))
                raise ConfigError(f"there is no setting named {name}{hints}")
            if value is not None:
                grouped[group_of[name]][name] = value
        try:
            return Config.model_validate(grouped)
        except ValidationError as error:
            raise ConfigError(describe_invalid(error, skip=1)[0]) from None


def settings() -> list[tuple[str, str, list[str], FieldInfo]]:
    """Every setting: its group, its name, all the names that it answers to, and its field."""
    found = []
    for group, group_field in Config.model_fields.items():
        for name, field in getattr(group_field.annotation, "model_fields", {}).items():
            found.append((group, name, getattr(field.validation_alias, "choices", [name]), field))
    return found
