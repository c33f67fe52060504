"""Settings. Each field is a flag of `hicache serve`, a HICACHE_* variable and a keyword of `Engine`."""

import difflib
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, ByteSize, ConfigDict, Field, PositiveInt, ValidationError, model_validator
from pydantic.fields import FieldInfo

from hicache.errors import ConfigError, describe_invalid


def _setting(default: Any, description: str, *names: str) -> Any:
    """`names` lists ours and then those that SGLang or vLLM use, where they differ."""
    return Field(default, description=description, validation_alias=AliasChoices(*names) if names else None)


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
    storage: Literal["file", "none"] = _setting("file", "The storage tier.", "storage", "hicache_storage_backend")
    storage_dir: Path | None = _setting(None, "Where the store lives. Default: the user's cache folder.")
    storage_size: ByteSize | None = _setting(
        None, "The store's budget. Default: a fifth of the free space, at most 50GB."
    )
    write_policy: Literal["write_through", "write_back"] = _setting(
        "write_through",
        "Copy pages to the lower tiers as they are computed, or only as they leave the device.",
        *("write_policy", "hicache_write_policy"),
    )
    eviction_policy: Literal["auto", "lru", "lfu"] = _setting(
        "auto", "Which pages leave memory first; auto is lru.", "eviction_policy", "radix_eviction_policy"
    )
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


class ServerConfig(_Group):
    host: str = _setting("127.0.0.1", "The address to listen on.")
    port: Annotated[int, Field(ge=0, le=65535)] = _setting(8000, "The port to listen on.")
    admin_key: str | None = _setting(None, "The bearer token for admin routes, which need one beyond loopback.")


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
