"""What every rank does, the first included. Each public method is called on all of them at once."""

import mmap
import threading
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from hicache import system
from hicache.config import ModelConfig
from hicache.engine.model import ModelInfo
from hicache.engine.parallel.slicing import Share, SlicedWeights, rank_spec
from hicache.engine.parallel.summing import Group, SummingOps
from hicache.engine.plan import Outcome, Plan
from hicache.engine.platforms.choice import choose_platform
from hicache.engine.platforms.interface import DeviceRoom
from hicache.kernels.interface import StepLimits
from hicache.layout import PageLayout
from hicache.tiers.memory import RamPages


class Rank:
    """Layouts and page numbers are the whole model's."""

    def __init__(self, config: ModelConfig, model: ModelInfo, share: Share, arena: int, cleanup: ExitStack) -> None:
        """`arena` is a file in RAM that all ranks map. It holds the host pool and storage's buffers."""
        threads = max((config.threads or system.allowed_cores()) // share.ranks, 1)
        self.platform = choose_platform(config.model_copy(update={"threads": threads}), model, cleanup)
        self.arena = np.frombuffer(mmap.mmap(arena, 0), np.uint8)
        self.group: Group | None = None
        self._model = model
        self._share = share
        self._copy_lock = threading.Lock()  # a pool expects one thread to start its copies

    def check(self, layout: PageLayout) -> None:
        self.platform.check(rank_spec(self._model.spec, self._share.ranks), self._own(layout))

    def load_weights(self) -> str:
        self.weights = SlicedWeights(self._model, self.platform, self._share)
        return self.weights.digest

    def join(self, rendezvous_file: str, timeout_s: float) -> None:
        self.group = Group(rendezvous_file, self._share, self.platform.torch_device.type == "cuda", timeout_s)

    def measure_room(self, layout: PageLayout, limits: StepLimits) -> DeviceRoom:
        return self.platform.measure_room(self._forward, self._own(layout), limits)

    def start(self, layout: PageLayout, limits: StepLimits, capacity: int) -> None:
        own = self._own(layout)
        self._runner, self._pages = self.platform.start(self._forward, own, limits, capacity)
        # A page is its ranks' parts end to end, so the arena is also a pool of those parts.
        parts = self.arena[: len(self.arena) // own.page_bytes * own.page_bytes].reshape(-1, own.page_bytes)
        self._parts = RamPages(own, len(parts), parts)

    def step(self, plan: Plan) -> list[Outcome]:
        outcomes = self._runner.launch(plan)()
        assert self.group is not None
        self.group.check()
        return [Outcome(outcome.finite, []) for outcome in outcomes] if self._share.number else outcomes

    def register(self, first_page: int, count: int) -> None:
        """A GPU can reach only pinned memory."""
        ranks = self._share.ranks
        if pin := getattr(self._pages, "pin", None):
            pin(self._parts.rows[first_page * ranks : (first_page + count) * ranks])

    def copy(self, source: int, target: int) -> None:
        with self._copy_lock:
            self._pages.copy(source, target)
            wait = self._pages.fence()
        wait()

    def load(self, arena_pages: list[int], pages: list[int]) -> None:
        with self._copy_lock:
            copy = self._pages.load(self._parts, self._own_parts(arena_pages), pages)
        copy.result()

    def offload(self, pages: list[int], arena_pages: list[int]) -> None:
        with self._copy_lock:
            copy = self._pages.offload(pages, self._parts, self._own_parts(arena_pages))
        copy.result()

    def _forward(self, ops: Any) -> Any:
        assert self.group is not None
        summing: Any = SummingOps(ops, self.group, self.weights.partial_matrices)
        return self.weights.decoder(summing)

    def _own(self, layout: PageLayout) -> PageLayout:
        return replace(layout, kv_heads=layout.kv_heads // self._share.ranks)

    def _own_parts(self, arena_pages: list[int]) -> list[int]:
        return [page * self._share.ranks + self._share.number for page in arena_pages]
