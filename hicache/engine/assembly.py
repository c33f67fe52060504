"""Start-up: puts the model, the cache and the scheduler together."""

import json
import logging
import time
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
from hicache.engine.plan import Plan, Runner
from hicache.engine.platforms.interface import Platform
from hicache.engine.scheduler import Scheduler
from hicache.errors import ConfigError
from hicache.kernels.interface import Span, StepLimits
from hicache.layout import PageLayout, ceil_div
from hicache.loader.dummy import DummySource
from hicache.loader.safetensors import SafetensorsSource
from hicache.models.decoder import Decoder
from hicache.radix.eviction import POLICIES
from hicache.tiers.cache import TieredCache
from hicache.tiers.memory import DeviceMemory, RamPages
from hicache.tiers.placement import Placement
from hicache.tiers.storage import StorageTier
from hicache.tiers.storage.link import StoreLink
from hicache.tiers.storage.prefetch import READER_THREADS, PrefetchPolicy
from hicache.tiers.storage.writes import WRITE_STALL_S
from hicache.tiers.stores import LOCAL_STORES
from hicache.tiers.stores.protocol import Store, StoreLimits
from hicache.tiers.tier import MemoryTier
from hicache.workers import Workers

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
    kv_dtype = torch.int8 if config.cache.kv_cache_dtype == "int8" else platform.backend.kv_dtype
    layout = PageLayout(spec.layers, spec.kv_heads, spec.head_dim, config.cache.page_size, kv_dtype)
    platform.check(spec, layout)
    decoder, weights_digest = _load_weights(model, platform)
    identity = [weights_digest, spec.identity(), layout.page_size, str(kv_dtype), platform.backend.numerics]

    try:
        room = platform.measure_room(decoder, layout, limits)
        device_pages, host_pages = sizing.pool_pages(config.cache, room, layout.page_bytes)
        context = sizing.context_tokens(
            config.model.max_model_len, model.context_tokens, device_pages * layout.page_size
        )
        limits = replace(limits, context_tokens=context)
        runner, device = platform.start(decoder, layout, limits, device_pages)
    except torch.OutOfMemoryError as error:
        advice = "lower --device-cache-size, --max-num-batched-tokens or --max-num-seqs"
        raise ConfigError(f"a step does not fit in the memory of {platform.device_name}: {advice}") from error
    # A size that was asked for fails now or never.
    host = platform.host_pool(layout, host_pages, config.cache.host_bytes(0) is None) if host_pages else None
    storage = None
    if store:
        link = StoreLink(store, device, mailbox.wake)
        policy = PrefetchPolicy(config.cache.prefetch_policy, layout.page_size, link.run_pages)
        policy.note_prefill(*_time_prefill(runner, limits, layout.page_size))
        storage = StorageTier(link, cleanup.enter_context(Workers(READER_THREADS, "hicache-read")), writer, policy)

    scheduler = Scheduler(_join_tiers(config.cache, device, host, storage, mailbox.wake), limits)
    loop = StepLoop(scheduler, runner, mailbox, config.scheduler.watchdog_timeout, config.scheduler.crash_dump_folder)
    cleanup.callback(loop.stop)
    return Assembly(loop, json.dumps(identity, sort_keys=True), context)


def _time_prefill(runner: Runner, limits: StepLimits, page_size: int) -> tuple[int, float]:
    """Tokens and seconds of a small step, so that the first request can already judge storage."""
    tokens, start_s = min(ceil_div(limits.tokens, 16), limits.context_tokens), time.perf_counter()
    runner.launch(Plan([Span([0] * tokens, 0, list(range(ceil_div(tokens, page_size))), wants_logits=False)], []))()
    return tokens, time.perf_counter() - start_s


def _choose_platform(config: Config, model: ModelInfo, cleanup: ExitStack) -> Platform:
    """Imports only the kernels that will run: each set needs a compiler that is slow to import."""
    if config.model.device == "cpu" or (config.model.device == "auto" and not torch.cuda.is_available()):
        from hicache.engine.platforms.cpu import CpuPlatform

        return CpuPlatform(config.model.threads, cleanup)
    try:
        from hicache.engine.platforms.cuda import CudaPlatform
    except ModuleNotFoundError as error:
        raise ConfigError(f"the GPU path needs {error.name}, which comes with torch's CUDA builds") from error
    return CudaPlatform(model.dtype, cleanup)


def _load_weights(model: ModelInfo, platform: Platform) -> tuple[Decoder[Any], str]:
    source: SafetensorsSource | DummySource
    if model.weights_folder:
        source = SafetensorsSource(model.weights_folder)
    else:
        source = DummySource(model.dtype, platform.torch_device, platform.device_name)
    try:
        with progress.if_slow("Loading the weights", after_s=3):
            return Decoder(model.spec, source, platform.backend), source.finish()
    except torch.OutOfMemoryError as error:
        raise ConfigError(f"the weights do not fit in the free memory of {platform.device_name}") from error


def _open_store(config: CacheConfig, writer: Workers, cleanup: ExitStack) -> Store | None:
    if config.storage == "none" or config.no_prefix_cache or config.storage_size == 0:
        return None
    directory = system.storage_directory(config.storage_dir)
    limits = StoreLimits(config.storage_size, config.storage_ttl, config.storage_write_budget)
    store = LOCAL_STORES[config.storage](directory, limits)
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
    placement = Placement(MemoryTier(device, rank), host_tier, storage, config.write_policy, wake)
    cache = TieredCache(placement, reuse=not config.no_prefix_cache)
    for name, tier in cache.stats().items():
        if tier:
            size, tokens = sizing.readable(tier["capacity_bytes"]), f"{tier['capacity_tokens']:,}"
            logger.info("%s tier: %s, %s tokens", name.title(), size, tokens)
    return cache
