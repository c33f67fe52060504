"""Start-up: puts the model, the cache and the scheduler together."""

import json
import logging
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch

from hicache import progress, system
from hicache.config import CacheConfig, Config
from hicache.engine import sizing
from hicache.engine.loop import Mailbox, StepLoop
from hicache.engine.model import ModelInfo
from hicache.engine.platforms.interface import Platform
from hicache.engine.scheduler import Scheduler
from hicache.errors import ConfigError
from hicache.kernels.interface import StepLimits
from hicache.layout import PageLayout
from hicache.loader.dummy import DummySource
from hicache.loader.safetensors import SafetensorsSource
from hicache.models.decoder import Decoder
from hicache.radix.eviction import POLICIES
from hicache.tiers.cache import TieredCache
from hicache.tiers.memory import DeviceMemory, RamPages
from hicache.tiers.placement import Placement
from hicache.tiers.storage import READER_THREADS, WRITE_STALL_S, StorageTier
from hicache.tiers.stores.file import FileStore
from hicache.tiers.stores.protocol import Store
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
    platform = _choose_platform(config, model, cleanup)
    limits = StepLimits(
        config.scheduler.max_num_batched_tokens or platform.default_step_tokens,
        config.scheduler.max_num_seqs or platform.default_sequences,
        sizing.context_tokens(config.model.max_model_len, model.context_tokens),
    )
    writer = cleanup.enter_context(Workers(1, "hicache-write"))
    store = _open_store(config.cache, writer, cleanup)
    layout = PageLayout(spec.layers, spec.kv_heads, spec.head_dim, config.cache.page_size, platform.backend.kv_dtype)
    decoder, weights_digest = _load_weights(model, platform)
    identity = [weights_digest, spec.identity(), layout.page_size, str(layout.dtype), platform.backend.numerics]

    room = platform.measure_room(decoder, layout, limits)
    device_pages, host_pages = sizing.pool_pages(config.cache, room, layout.page_bytes)
    context = sizing.context_tokens(config.model.max_model_len, model.context_tokens, device_pages * layout.page_size)
    limits = replace(limits, context_tokens=context)
    runner, device = platform.start(decoder, layout, limits, device_pages)
    host = platform.host_pool(layout, host_pages) if host_pages else None
    if host and config.cache.host_bytes(0) is not None:
        with progress.if_slow("Pinning the host pool"):  # a size that was asked for fails now or never
            host.ensure_resident(host_pages)
    readers = cleanup.enter_context(Workers(READER_THREADS, "hicache-read"))
    storage = StorageTier(store, device, readers, writer, mailbox.wake) if store else None

    cache = _join_tiers(config.cache, device, host, storage, mailbox.wake)
    loop = StepLoop(Scheduler(cache, limits), runner, mailbox)
    cleanup.callback(loop.stop)
    return Assembly(loop, json.dumps(identity, sort_keys=True), context)


def _choose_platform(config: Config, model: ModelInfo, cleanup: ExitStack) -> Platform:
    """Imports only the kernels that will run: each set needs a compiler that is slow to import."""
    if config.model.device == "cpu" or (config.model.device == "auto" and not torch.cuda.is_available()):
        from hicache.engine.platforms.cpu import CpuPlatform

        return CpuPlatform(config.model.threads, cleanup)
    try:
        from hicache.engine.platforms.cuda import CudaPlatform
    except ModuleNotFoundError as error:
        raise ConfigError(f"the GPU path needs {error.name}, which comes with torch's CUDA builds") from error
    return CudaPlatform(model.spec, model.dtype, config.cache.page_size, cleanup)


def _load_weights(model: ModelInfo, platform: Platform) -> tuple[Decoder[Any], str]:
    source: SafetensorsSource | DummySource
    if model.weights_folder:
        source = SafetensorsSource(model.weights_folder)
    else:
        source = DummySource(model.dtype, platform.torch_device, platform.device_name)
    try:
        with progress.if_slow("Loading the weights", after_s=3):
            return Decoder(model.spec, source.read, platform.backend), source.finish()
    except torch.OutOfMemoryError as error:
        raise ConfigError(f"the weights do not fit in the free memory of {platform.device_name}") from error


def _open_store(config: CacheConfig, writer: Workers, cleanup: ExitStack) -> Store | None:
    if config.storage == "none" or config.no_prefix_cache or config.storage_size == 0:
        return None
    directory = (config.storage_dir or system.user_cache_dir()).expanduser().absolute()
    store = FileStore(directory, config.storage_size)
    cleanup.callback(lambda: wait([writer.submit(store.close)], WRITE_STALL_S))
    logger.info("KV pages, which can reveal their prompts, are stored in %s", directory)
    return store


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
            size, tokens = sizing.readable(tier["capacity_bytes"]), f"{tier['capacity_tokens']:,}"
            logger.info("%s tier: %s, %s tokens", name.title(), size, tokens)
    return cache
