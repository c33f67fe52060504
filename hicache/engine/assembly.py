"""Start-up: sizes the tiers and puts the model, the cache and the scheduler together."""

import logging
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import ExitStack
from dataclasses import dataclass

from pydantic import ByteSize

from hicache import progress, system
from hicache.config import CacheConfig, Config
from hicache.engine.loop import Mailbox, StepLoop
from hicache.engine.model import ModelInfo
from hicache.engine.runner import CpuRunner
from hicache.engine.scheduler import Scheduler
from hicache.errors import ConfigError
from hicache.kernels.cpu.backend import CpuBackend
from hicache.kernels.interface import StepLimits
from hicache.layout import PageLayout
from hicache.loader.safetensors import SafetensorsSource
from hicache.models.decoder import Decoder
from hicache.radix.eviction import POLICIES
from hicache.tiers.cache import TieredCache
from hicache.tiers.memory import CpuDevicePages, DeviceMemory, RamPages
from hicache.tiers.placement import Placement
from hicache.tiers.storage import READER_THREADS, WRITE_STALL_S, StorageTier
from hicache.tiers.stores.file import FileStore
from hicache.tiers.tier import MemoryTier
from hicache.tiers.workers import Workers

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Assembly:
    loop: StepLoop
    identity: str  # all that shapes this engine's KV
    context_tokens: int


def assemble(config: Config, model: ModelInfo, cleanup: ExitStack) -> Assembly:
    spec, mailbox = model.spec, Mailbox()
    backend = CpuBackend(config.model.threads or system.allowed_cores())
    cleanup.callback(backend.close)
    layout = PageLayout(spec.layers, spec.kv_heads, spec.head_dim, config.cache.page_size, backend.kv_dtype)
    storage = _open_storage(config.cache, layout, mailbox.wake, cleanup)

    with progress.if_slow("Loading the weights", after_s=3):
        source = SafetensorsSource(model.folder)
        decoder = Decoder(spec, source.read, backend)
        identity = repr((source.finish(), spec, layout.page_size, layout.dtype, backend.numerics))
        del source  # unmaps the files

    device_pages, host_pages = _pool_pages(config.cache, layout)
    context_tokens = _context_tokens(config.model.max_model_len, model.context_tokens, device_pages * layout.page_size)
    limits = StepLimits(config.scheduler.max_num_batched_tokens, config.scheduler.max_num_seqs, context_tokens)
    device = CpuDevicePages(layout, device_pages, cleanup.enter_context(Workers(1, "hicache-copy")))
    runner = CpuRunner(backend.prepare(decoder, layout, device.tensor, limits))

    host = RamPages(layout, host_pages) if host_pages else None
    cache = _join_tiers(config.cache, device, host, storage, mailbox.wake)
    loop = StepLoop(Scheduler(cache, limits), runner, mailbox)
    cleanup.callback(loop.stop)
    return Assembly(loop, identity, context_tokens)


def _open_storage(
    config: CacheConfig, layout: PageLayout, wake: Callable[[], None], cleanup: ExitStack
) -> StorageTier | None:
    if config.storage == "none" or config.no_prefix_cache or config.storage_size == 0:
        return None
    directory = (config.storage_dir or system.user_cache_dir()).expanduser().absolute()
    readers = cleanup.enter_context(Workers(READER_THREADS, "hicache-read"))
    writer = cleanup.enter_context(Workers(1, "hicache-write"))
    storage = StorageTier(FileStore(directory, config.storage_size), layout, readers, writer, wake)
    cleanup.callback(lambda: wait([storage.close()], WRITE_STALL_S))
    logger.info("KV pages, which can reveal their prompts, are stored in %s", directory)
    return storage


def _pool_pages(config: CacheConfig, layout: PageLayout) -> tuple[int, int]:
    available_bytes = system.available_memory_bytes()
    device_bytes = available_bytes // 4 if config.device_cache_size is None else config.device_cache_size
    host_bytes = 0 if config.no_prefix_cache else config.host_bytes(device_bytes) or 0
    if device_bytes + host_bytes > available_bytes:
        raise ConfigError(
            f"the device and host caches need {_size(device_bytes + host_bytes)} of RAM, "
            f"but {_size(available_bytes)} is available"
        )
    if min(device_bytes, host_bytes or device_bytes) < layout.page_bytes:
        raise ConfigError(f"a cache size must be at least one page, which is {_size(layout.page_bytes)} for this model")
    return device_bytes // layout.page_bytes, host_bytes // layout.page_bytes


def _context_tokens(wanted: int | None, model_tokens: int, pool_tokens: int) -> int:
    if wanted and wanted > model_tokens:
        raise ConfigError(f"max_model_len is {wanted}, but the model takes at most {model_tokens} tokens")
    if wanted and wanted > pool_tokens:
        raise ConfigError(f"max_model_len is {wanted}, but the device cache holds only {pool_tokens} tokens")
    return wanted or min(model_tokens, pool_tokens)


def _join_tiers(
    config: CacheConfig,
    device: DeviceMemory,
    host: RamPages | None,
    storage: StorageTier | None,
    wake: Callable[[], None],
) -> TieredCache:
    rank = POLICIES["lru" if config.eviction_policy == "auto" else config.eviction_policy]
    host_tier = MemoryTier(host, rank) if host else None
    placement = Placement(MemoryTier(device, rank), host_tier, storage, config.write_policy == "write_through", wake)
    cache = TieredCache(placement, reuse=not config.no_prefix_cache)
    for name, tier in cache.stats().items():
        if tier:
            logger.info(
                "%s tier: %s, %s tokens", name.title(), _size(tier["capacity_bytes"]), f"{tier['capacity_tokens']:,}"
            )
    return cache


def _size(size_bytes: int) -> str:
    return ByteSize(size_bytes).human_readable(decimal=True)
