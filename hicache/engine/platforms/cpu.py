"""Running on the CPU."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from hicache import system
from hicache.engine.plan import Outcome, Plan, Runner
from hicache.engine.platforms.interface import DeviceRoom
from hicache.errors import ConfigError
from hicache.kernels.cpu.backend import CpuBackend
from hicache.kernels.cpu.rowwise import MAX_HEAD_DIM
from hicache.kernels.interface import Backend, Forward, Span, Step, StepLimits
from hicache.layout import PageLayout
from hicache.models.spec import ModelSpec
from hicache.sampler.cpu import CpuSampler
from hicache.sampler.draw import Draw
from hicache.tiers.memory import CpuDevicePages, DeviceMemory, RamPages
from hicache.workers import Workers


class CpuRunner:
    overlaps_steps = False  # planning would take a core from the kernels

    def __init__(self, step: Step, sampler: CpuSampler) -> None:
        self._step = step
        self._sampler = sampler

    def launch(self, plan: Plan) -> Callable[[], list[Outcome]]:
        output = self._step(plan.spans)
        outcomes = plan.outcomes(output.finite.tolist(), self._sampler(plan.draws), plan.state_sums(output))
        return lambda: outcomes


class CpuPlatform:
    torch_device = torch.device("cpu")
    device_name = "CPU"
    default_step_tokens = 512
    default_sequences = 64

    def __init__(self, threads: int | None, cleanup: ExitStack) -> None:
        self._threads = threads or system.allowed_cores()
        self._backend = CpuBackend(self._threads)
        self.backend: Backend[Any] = self._backend
        cleanup.callback(self.backend.close)
        self._copier = cleanup.enter_context(Workers(1, "hicache-copy"))

    def check(self, spec: ModelSpec, layout: PageLayout) -> None:
        if spec.head_dim > MAX_HEAD_DIM:
            raise ConfigError(f"head_dim is {spec.head_dim}; the CPU kernels take at most {MAX_HEAD_DIM}")

    def measure_room(self, forward: Forward[Any], layout: PageLayout, limits: StepLimits) -> DeviceRoom:
        available_bytes = system.available_memory_bytes()
        return DeviceRoom(available_bytes // 4, available_bytes, is_ram=True)

    def start(
        self, forward: Forward[Any], layout: PageLayout, limits: StepLimits, capacity: int
    ) -> tuple[Runner, DeviceMemory]:
        pages = CpuDevicePages(layout, capacity, self._copier)
        step = self.backend.prepare(forward, layout, pages.tensor, limits)
        logits = step([Span([0], 0, [0], logit_rows=1)]).logits
        sampler = CpuSampler(self._backend.new_program(), self._threads, logits, limits.logit_rows)
        sampler([Draw()])  # compiles it
        return CpuRunner(step, sampler), pages

    def host_pool(self, layout: PageLayout, capacity: int, on_demand: bool) -> RamPages:
        return RamPages(layout, capacity)
