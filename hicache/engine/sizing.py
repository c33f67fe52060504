"""How large the pools and the context are, and the errors when they cannot be."""

from pydantic import ByteSize

from hicache import system
from hicache.config import CacheConfig
from hicache.engine.platforms.interface import DeviceRoom
from hicache.errors import ConfigError
from hicache.layout import PageLayout


def pool_pages(config: CacheConfig, room: DeviceRoom, page_bytes: int) -> tuple[int, int]:
    """Pages on the device and on the host."""
    device_bytes = room.default_bytes if config.device_cache_size is None else config.device_cache_size
    _check_fits("device", device_bytes, page_bytes, room.most_bytes)
    ram_bytes = system.available_memory_bytes() - (device_bytes if room.is_ram else 0)
    host_bytes = config.host_bytes(device_bytes)
    if config.no_prefix_cache or host_bytes == 0 or (host_bytes is None and room.is_ram):
        return device_bytes // page_bytes, 0
    host_bytes = host_bytes or ram_bytes // 4
    _check_fits("host", host_bytes, page_bytes, ram_bytes)
    return device_bytes // page_bytes, host_bytes // page_bytes


def pool_tokens(layout: PageLayout, pages: int) -> int:
    """The longest sequence that a device pool can run."""
    if pages <= layout.state_pages:
        size = readable(layout.state_pages * layout.page_bytes)
        raise ConfigError(f"the device cache must be larger than one sequence's recurrent state, which is {size}")
    return (pages - layout.state_pages) * layout.page_size


def context_tokens(wanted: int | None, model_tokens: int, pool_tokens: int | None = None) -> int:
    if wanted and wanted > model_tokens:
        raise ConfigError(f"max_model_len is {wanted}, but the model takes at most {model_tokens} tokens")
    if wanted and pool_tokens and wanted > pool_tokens:
        raise ConfigError(f"max_model_len is {wanted}, but the device cache holds only {pool_tokens} tokens")
    return wanted or min(model_tokens, pool_tokens or model_tokens)


def readable(size_bytes: int) -> str:
    return ByteSize(size_bytes).human_readable(decimal=True)


def _check_fits(tier: str, size_bytes: int, page_bytes: int, room_bytes: int) -> None:
    if (needed_bytes := max(size_bytes, page_bytes)) > room_bytes:
        raise ConfigError(f"the {tier} cache needs {readable(needed_bytes)}, but {readable(room_bytes)} is available")
    if size_bytes < page_bytes:
        raise ConfigError(
            f"the {tier} cache must hold at least one page, which is {readable(page_bytes)} for this model"
        )
