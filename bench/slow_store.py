"""Times a request against ever slower stores, beside a miss, under `--prefetch-policy auto`."""

import random
import statistics
import tempfile
import threading
import time
from collections.abc import Sequence
from typing import Any
from unittest import mock

import numpy as np
import typer

from hicache import Engine, SamplingParams
from hicache.tiers.stores import LocalStore

_FIRST_TOKEN = SamplingParams(max_tokens=1)


def throttle(bytes_per_s: float) -> Any:
    """One disk, which all the readers share."""
    read, disk = LocalStore.read, threading.Lock()

    def slow_read(store: LocalStore, keys: Sequence[bytes], out: np.ndarray) -> Any:
        with disk:
            time.sleep(min(store.count_present(keys) * out[0].nbytes / bytes_per_s, 5))
        return read(store, keys, out)

    return mock.patch.object(LocalStore, "read", slow_read)


def first_token_s(engine: Engine, prompt: list[int]) -> float:
    engine.flush_cache()
    start_s = time.perf_counter()
    engine.generate([prompt], _FIRST_TOKEN)
    return time.perf_counter() - start_s


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", tokens: int = 2048, repeats: int = 3) -> None:
    prompt = random.Random(0).choices(range(100, 30_000), k=tokens)
    typer.echo("| store | first request | median | miss | median over miss |\n| --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory(dir=".", prefix=".bench-") as store, Engine(model, no_prefix_cache=True) as cold:
        for megabytes_per_s in (1000, 40, 10, 0.1):
            with Engine(model, storage_dir=store) as engine:  # each starts knowing nothing of the store
                engine.warm(prompt)
                with throttle(megabytes_per_s * 1e6):
                    pairs = [(first_token_s(engine, prompt), first_token_s(cold, prompt)) for _ in range(repeats)]
            ours_s, miss_s = map(statistics.median, zip(*pairs, strict=True))
            times = " | ".join(f"{seconds:.2f} s" for seconds in (pairs[0][0], ours_s, miss_s))
            typer.echo(f"| {megabytes_per_s:g} MB/s | {times} | {ours_s / miss_s:.2f} |")


if __name__ == "__main__":
    typer.run(main)
