"""Times the GPU path on made-up weights, each measure beside its baseline. It needs no network."""

import gc
import math
import random
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import torch
import typer
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

from hicache import Engine, SamplingParams
from hicache.config import ModelConfig
from hicache.engine.model import ModelInfo
from hicache.kernels.cuda.device import CudaDevice
from hicache.models.shapes import SHAPES
from hicache.tiers.cuda import CudaPages, PinnedPages
from hicache.workers import Workers


@dataclass(frozen=True)
class Row:
    measure: str
    ours: float
    baseline: float
    unit: str
    baseline_name: str
    target_ratio: float

    def __str__(self) -> str:
        ratio = self.ours / self.baseline
        figures = f"{self.ours:,.1f} {self.unit} | {self.baseline:,.1f} ({self.baseline_name})"
        verdict = "met" if ratio >= self.target_ratio else "MISSED"
        return f"| {self.measure} | {figures} | {ratio:.2f}× | {self.target_ratio:g}×, {verdict} |"


class Benchmark:
    def __init__(self, shape: str, shrink: int) -> None:
        self._shape, self._shrink = shape, shrink
        self._device = CudaDevice()
        self._spec = spec = ModelInfo.load(ModelConfig.model_validate({"model": shape, "load_format": "dummy"})).spec
        self._layout = spec.page_layout(16, torch.bfloat16)
        self._token_bytes = self._layout.page_bytes // self._layout.page_size
        attention_width = 2 * (spec.heads + spec.kv_heads) * spec.head_dim
        self._layer_weights = spec.layers * spec.hidden_size * (attention_width + 3 * spec.mlp_size)
        self._random = random.Random(0)

    def restore(self) -> Iterator[Row]:
        count = self._scaled(32768) // self._layout.page_size
        with Workers(1, "watcher") as watchers:
            pages, host = (
                CudaPages(self._device, self._layout, count, watchers),
                PinnedPages(self._device, self._layout, count),
            )
            sources, targets = (self._random.sample(range(count), count) for _ in range(2))
            ours_s = self._time(lambda: pages.load(host, sources, targets).result())
        plain = self._device.download(pages.tensor)
        plain_s = self._time(lambda: pages.tensor.copy_(plain, non_blocking=True))
        size_gb = pages.tensor.nbytes / 1e9
        yield Row("host to device restore", size_gb / ours_s, size_gb / plain_s, "GB/s", "plain pinned copy", 0.85)

    def kernels(self) -> Iterator[Row]:
        size, length, steps = self._scaled(8192), self._scaled(8192), self._scaled(256)
        matrix = torch.randn(size, size, dtype=torch.bfloat16, device=self._device.torch_device)
        matmul_rate = 10 * 2 * size**3 / self._time(lambda: [matrix @ matrix for _ in range(10)])
        large = matrix.repeat(16, 1)
        copy = torch.empty_like(large)
        bandwidth = 10 * 2 * large.nbytes / self._time(lambda: [copy.copy_(large) for _ in range(10)])
        with self._engine(no_prefix_cache=True, device_cache_size=4 * length * self._token_bytes) as engine:
            prefill_s = self._time(lambda: self._generate(engine, [self._tokens(length)], 1))
            one_s = self._time(lambda: self._generate(engine, [[5]], 1))
            each_token_s = (self._time(lambda: self._generate(engine, [[5]], 1 + steps)) - one_s) / steps
        spec = self._spec
        weight_bytes = 2 * (self._layer_weights + spec.vocab_size * spec.hidden_size)
        operations = 2 * length * (self._layer_weights + length * spec.layers * spec.heads * spec.head_dim)
        yield Row("decode, batch 1", weight_bytes / each_token_s / 1e9, bandwidth / 1e9, "GB/s", "device copy", 0.7)
        yield Row("prefill at 8k", operations / prefill_s / 1e12, matmul_rate / 1e12, "TFLOP/s", "square matmul", 0.6)

    def host_hit(self) -> Iterator[Row]:
        length = self._scaled(32768)
        prompts = [self._tokens(length) for _ in range(4)]
        pool_bytes = (length + 64) * self._token_bytes  # so that each prompt evicts the last
        with self._engine(device_cache_size=pool_bytes, host_cache_size=5 * pool_bytes) as engine:
            runs = [partial(self._generate, engine, [prompt], 1) for prompt in prompts]
            cold_s, hit_s = (statistics.median(self._time(run, 1) for run in runs) for _ in range(2))
            hits = engine.cache_stats()["cached_tokens_by_tier"]
        assert hits["host"] > hits["device"], f"the prompts did not come from the host: {hits}"
        yield Row("first token at 32k, host hit", length / hit_s, length / cold_s, "tokens/s", "cold", 10)

    def multi_turn(self) -> Iterator[Row]:
        """Three further turns of 64 conversations, whose first turn is not timed."""
        pool_bytes, count, turn = self._scaled(16 * 10**9), max(self._scaled(64), 8), self._scaled(32)
        length = 4 * pool_bytes // self._token_bytes // count

        def rate(host_bytes: int) -> float:
            histories, turn_times_s = [self._tokens(length) for _ in range(count)], []
            with self._engine(device_cache_size=pool_bytes, host_cache_size=host_bytes) as engine:
                for _ in range(4):
                    start_s = time.perf_counter()
                    replies = self._generate(engine, histories, turn)
                    turn_times_s.append(time.perf_counter() - start_s)
                    histories = [
                        old + reply + self._tokens(turn) for old, reply in zip(histories, replies, strict=True)
                    ]
            return 3 * count * turn / sum(turn_times_s[1:])

        yield Row("multi-turn, 4× the device pool", rate(5 * pool_bytes), rate(0), "tokens/s", "device cache alone", 5)

    def against_transformers(self) -> Iterator[Row]:
        """256 questions on 8 documents of 2k tokens, 128 tokens each. Both sides start cold."""
        reply = self._scaled(128)

        def prompts() -> list[list[int]]:
            documents = [self._tokens(self._scaled(2048)) for _ in range(8)]
            return [documents[index % 8] + self._tokens(self._scaled(64)) for index in range(self._scaled(256))]

        with self._engine(host_cache_size=0) as engine:
            ours_s = self._time(lambda: self._generate(engine, prompts(), reply), 2)
        self.release_memory()
        with self._device.torch_device:
            model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**SHAPES[self._shape]), dtype=torch.bfloat16)
        settings = GenerationConfig(max_new_tokens=reply, do_sample=False, eos_token_id=-1, pad_token_id=0)

        def theirs() -> None:
            batch = prompts()
            outputs = model.eval().generate_batch(batch, settings, persistent_manager=True)
            assert sum(len(output.generated_tokens) for output in outputs.values()) == len(batch) * reply

        tokens, theirs_s = self._scaled(256) * reply, self._time(theirs, 2)
        model.destroy_cached_continuous_batching_manager()
        yield Row("throughput", tokens / ours_s, tokens / theirs_s, "tokens/s", "Transformers' generate_batch", 2)

    def release_memory(self) -> None:
        gc.collect()
        self._device.close()

    def _engine(self, **options: Any) -> Engine:
        self.release_memory()
        return Engine(self._shape, load_format="dummy", device="cuda", storage="none", **options)

    def _generate(self, engine: Engine, prompts: list[list[int]], tokens: int) -> list[list[int]]:
        params = SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True)
        return [result.token_ids for result in engine.generate(prompts, params)]

    def _time(self, work: Callable[[], object], repeats: int = 5) -> float:
        """The best of several runs, which leaves out compiling."""
        best_s = math.inf
        for _ in range(repeats):
            self._device.synchronize()
            start_s = time.perf_counter()
            work()
            self._device.synchronize()
            best_s = min(best_s, time.perf_counter() - start_s)
        return best_s

    def _tokens(self, count: int) -> list[int]:
        return self._random.choices(range(3, self._spec.vocab_size), k=count)

    def _scaled(self, size: int) -> int:
        return max(size // self._shrink, 2)


MEASURES = ["restore", "kernels", "host_hit", "multi_turn", "against_transformers"]


def main(
    measures: Annotated[list[str] | None, typer.Argument(help=f"Any of {', '.join(MEASURES)}.")] = None,
    shape: str = "Llama-3.1-8B",
    shrink: Annotated[int, typer.Option(help="Divide every size by this, for a quick trial.")] = 1,
) -> None:
    benchmark = Benchmark(shape, shrink)
    typer.echo("| measure | hicache | baseline | ratio | target |\n| --- | --- | --- | --- | --- |")
    for measure in measures or MEASURES:
        for row in getattr(benchmark, measure)():
            typer.echo(row)
        benchmark.release_memory()


if __name__ == "__main__":
    typer.run(main)
