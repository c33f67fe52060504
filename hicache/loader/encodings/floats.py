"""Weights in small floats: FP8, MXFP4, and ModelOpt's FP8 and NVFP4.

The scales for activations and for KV are passed over, since neither is rounded so far here.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch

from hicache.errors import ConfigError
from hicache.kernels.forms import Codes, Levels, Quantised
from hicache.layout import ceil_div
from hicache.loader.encodings.module import FLOATS, Module

FP4_LEVELS = tuple(sign * level for sign in (1, -1) for level in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0))

_BYTE_LEVELS: dict[torch.dtype, Levels] = {torch.float8_e4m3fn: "e4m3", torch.int8: "signed"}
_MODELOPT_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "W4A16_NVFP4")


def read_scales(module: Module, key: str) -> torch.Tensor:
    """Two-dimensional, in a type that the kernels read and that holds them exactly."""
    scales = module.read(key, (*FLOATS, torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.uint8))
    if scales.dtype.itemsize == 1:
        scales = (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).bfloat16()
    if scales.ndim > 2 or not scales.numel():
        raise module.error(key, f"has the shape {list(scales.shape)}, which is no grid of scales")
    return scales if scales.ndim == 2 else scales.reshape(-1, 1)


def by_output(module: Module, key: str, grid: torch.Tensor, block: tuple[int, ...] = ()) -> torch.Tensor:
    """From a value for each block of the weight to [runs of inputs, outputs]. A stated block may overhang."""
    if not block or grid.shape != tuple(map(ceil_div, module.shape, block)):
        if module.outputs % len(grid) or module.inputs % grid.shape[1]:
            raise module.error(key, f"has the shape {list(grid.shape)}, which does not divide {list(module.shape)}")
        block = module.outputs // len(grid), module.inputs // grid.shape[1]
    runs = torch.arange(0, module.inputs, math.gcd(module.inputs, block[1])) // block[1]
    return grid.T[runs][:, torch.arange(module.outputs) // block[0]]


def scaled_bytes(module: Module, scale_key: str, block: tuple[int, ...] = ()) -> Quantised:
    weight = module.read("weight", tuple(_BYTE_LEVELS), module.shape)
    scales, codes = by_output(module, scale_key, read_scales(module, scale_key), block), weight.view(torch.uint8)
    return Quantised(
        module.shape, 8, _BYTE_LEVELS[weight.dtype], lambda rows: Codes(codes[rows].T.contiguous(), (scales[:, rows],))
    )


def scaled_fp4(module: Module, key: str, overall_scale: torch.Tensor | None) -> Quantised:
    pairs = module.read(key, (torch.uint8,), (module.outputs, module.inputs // 2))
    grids = [read_scales(module, "weight_scale")] + ([] if overall_scale is None else [overall_scale])
    scales = [by_output(module, "weight_scale", grid) for grid in grids]

    def decode(rows: slice) -> Codes:
        both = pairs[rows].T.contiguous()
        return Codes(torch.stack([both & 15, both >> 4], dim=1).flatten(0, 1), tuple(part[:, rows] for part in scales))

    return Quantised(module.shape, 4, FP4_LEVELS, decode)


@dataclass(frozen=True)
class Fp8:
    block: tuple[int, ...]

    @staticmethod
    def of(config: dict[str, Any]) -> "Fp8":
        return Fp8(tuple(config.get("weight_block_size") or ()))

    def decode(self, module: Module) -> Quantised | None:
        key = next(filter(module.has, ["weight_scale_inv", "weight_scale"]), None)  # both multiply
        return scaled_bytes(module, key, self.block) if key else None


@dataclass(frozen=True)
class Mxfp4:
    def decode(self, module: Module) -> Quantised | None:
        return scaled_fp4(module, "weight_packed", None) if module.has("weight_packed") else None


@dataclass(frozen=True)
class ModelOpt:
    @staticmethod
    def of(config: dict[str, Any]) -> "ModelOpt":
        if (algorithm := config.get("quantization", config).get("quant_algo")) not in _MODELOPT_ALGORITHMS:
            raise ConfigError(f"ModelOpt's {algorithm} is not supported; these are: {', '.join(_MODELOPT_ALGORITHMS)}")
        return ModelOpt()

    def decode(self, module: Module) -> Quantised | None:
        if module.has("pre_quant_scale"):
            raise module.error("pre_quant_scale", "is not supported")
        if module.has("weight_scale_2"):
            return scaled_fp4(module, "weight", read_scales(module, "weight_scale_2"))
        return scaled_bytes(module, "weight_scale") if module.has("weight_scale") else None
