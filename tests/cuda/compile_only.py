"""Compiles every launch of the GPU path for a GPU that is not there, and prints what each kernel needs.

Usage: python -m tests.cuda.compile_only CAPABILITY. It needs a process without TRITON_INTERPRET.
"""

import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import torch
import triton
from transformers import AutoConfig
from triton.backends.compiler import GPUTarget

from hicache.kernels.cuda import pages, sampling
from hicache.kernels.cuda.backend import CudaBackend
from hicache.kernels.interface import Span, StepLimits
from hicache.kernels.sampling import Draws
from hicache.loader.dummy import DummyCheckpoint
from hicache.models.decoder import Decoder
from hicache.models.families import family
from hicache.models.shapes import SHAPES
from hicache.sampler.draw import Draw
from hicache.sampler.packing import pack
from tests.cuda.interpreted import InterpretedDevice
from tests.kernels import harness


def launch_everything(shape, dtype, kv_dtype, **changes):
    spec = family(shape["model_type"])(AutoConfig.for_model(**shape), 16)
    spec = replace(spec, **{"layers": 1, "vocab_size": 16, "hidden_size": 256, "mlp_size": 64} | changes)
    layout, device = spec.page_layout(16, kv_dtype), InterpretedDevice()
    backend, pool = CudaBackend(device, dtype), pages.allocate_pool(layout, 1, "cpu")
    decoder = Decoder(spec, DummyCheckpoint(dtype, "cpu", ""), backend)
    for device.multiprocessors in (1, 132):  # attention whole, and split
        step = backend.prepare(decoder, layout, pool, StepLimits(16, 4, 16))
        step([Span([0], 0, [0], True)] * 2 + [Span([0, 0], 0, [0], True)])
    host, pairs = torch.empty(1, layout.page_bytes, dtype=torch.uint8), torch.zeros(1, 2, dtype=torch.int32)
    for to_device in (True, False):
        pages.move(pool, layout, host, pairs, range(layout.layers), to_device)


def launch_cases(dtype):
    """Between them, these take every branch of the kernels that the two shapes leave out."""
    for name in ("Q5_K", "table", "e4m3", "renormalised experts", "rowwise"):
        case, backend = harness.CASES[name], CudaBackend(InterpretedDevice(), dtype)
        layout = case.layout(dtype)
        step = backend.prepare(case.forward(backend), layout, pages.allocate_pool(layout, 1, "cpu"), harness.LIMITS)
        if name == "e4m3":
            step(harness.single_rows(64))  # the tallest tile
            step(harness.single_rows(65))


def main(capability):
    target, run, shared_bytes = GPUTarget("cuda", capability, 32), triton.JITFunction.run, {}
    driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0
    )
    triton.runtime.driver.set_active(driver)

    def compile_instead(kernel, *arguments, warmup, **options):
        compiled = run(kernel, *arguments, warmup=True, **options)
        assert compiled.asm["cubin"]
        shared_bytes[kernel.__name__] = max(shared_bytes.get(kernel.__name__, 0), compiled.metadata.shared)

    triton.JITFunction.run = compile_instead
    launch_everything(SHAPES["Llama-3.1-8B"], torch.bfloat16, torch.bfloat16)
    sampling.sample(torch.zeros(1, 151_936), Draws(*map(torch.from_numpy, pack([Draw()], 151_936))))
    if capability == 80:  # once is enough for the rest, on the card with the least shared memory
        newer = {"sinks": True, "score_growth": (0.1, 64), "windows": (100,), "heads": 24, "head_dim": 80}
        launch_everything(SHAPES["Qwen3-0.6B"], torch.float16, torch.int8, **newer)
        gemma4 = {"layers": 3, "windows": (100, None, 100), "shared_kv_layers": 1, "layer_input_size": 0}
        launch_everything({"model_type": "gemma4_text"}, torch.bfloat16, torch.bfloat16, **gemma4)
        launch_everything(SHAPES["Qwen3.5-0.8B"], torch.bfloat16, torch.bfloat16, layers=2, recurrent_layers=(0,))
        launch_cases(torch.bfloat16)
    print(json.dumps(shared_bytes))


if __name__ == "__main__":
    main(int(sys.argv[1]))
