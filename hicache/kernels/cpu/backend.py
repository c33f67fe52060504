"""The CPU back end: runs a forward pass once to record it, then replays it for every step."""

import platform
from collections.abc import Callable, Sequence

import torch

from hicache.errors import ConfigError
from hicache.kernels.cpu.batch import Batch
from hicache.kernels.cpu.packer import CpuPacker
from hicache.kernels.cpu.program import Program
from hicache.kernels.cpu.recorder import Recorder
from hicache.kernels.cpu.simd import CPU_FEATURES
from hicache.kernels.interface import Forward, Span, Step, StepLimits, StepOutput
from hicache.kernels.packed import PackedMatrix
from hicache.layout import PageLayout
from hicache.workers import Workers


class CpuBackend(CpuPacker):
    numerics = "cpu-1"
    kv_dtype = torch.float16

    def __init__(self, threads: int) -> None:
        if platform.machine() == "x86_64" and not {"+avx2", "+fma", "+f16c"} <= CPU_FEATURES:
            raise ConfigError("this processor lacks AVX2, FMA or F16C, which the CPU kernels need")
        super().__init__()
        self._threads = threads
        self._helpers = Workers(threads - 1, "hicache-kernels")

    def prepare(
        self, forward: Forward[PackedMatrix], layout: PageLayout, pages: torch.Tensor, limits: StepLimits
    ) -> Step:
        program, batch = self.new_program(), Batch(layout, limits)
        recorder = Recorder(program, batch, layout, pages, limits)
        result = forward(recorder)
        program.kept.append(forward)
        logits, states = (rows.memory[:, : rows.width] for rows in (result, recorder.states or result))

        def step(spans: Sequence[Span]) -> StepOutput:
            rows = batch.fill(spans)
            extents = batch.extents.tolist()
            program.run(extents)
            finite = [not batch.overflowed[span_rows].any() for span_rows in rows]
            return StepOutput(logits[: extents[result.axis]], torch.tensor(finite), lambda index: states[rows[index]])

        step([Span([0], 0, [0], logit_rows=1)])  # compiles the kernels, starts the threads and touches the buffers
        return step

    def new_program(self) -> Program:
        return Program(self._helpers, self._threads)

    def change(self, work: Callable[[], None]) -> None:
        work()

    def close(self) -> None:
        self._helpers.shutdown()
