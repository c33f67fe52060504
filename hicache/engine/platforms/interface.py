"""What start-up asks of a kind of device."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch

from hicache.engine.plan import Runner
from hicache.kernels.interface import Backend, Forward, StepLimits
from hicache.layout import PageLayout
from hicache.models.spec import ModelSpec
from hicache.tiers.memory import DeviceMemory, RamPages


@dataclass(frozen=True)
class DeviceRoom:
    """What the device pool may take."""

    default_bytes: int
    most_bytes: int
    is_ram: bool


class Platform(Protocol):
    backend: Backend[Any]
    torch_device: torch.device
    device_name: str
    default_step_tokens: int
    default_sequences: int

    def check(self, spec: ModelSpec, layout: PageLayout) -> None:
        """Raises ConfigError if the kernels cannot run this model."""

    def measure_room(self, forward: Forward[Any], layout: PageLayout, limits: StepLimits) -> DeviceRoom:
        """Called once the weights are loaded."""

    def start(
        self, forward: Forward[Any], layout: PageLayout, limits: StepLimits, capacity: int
    ) -> tuple[Runner, DeviceMemory]: ...

    def host_pool(self, layout: PageLayout, capacity: int, on_demand: bool) -> RamPages: ...
