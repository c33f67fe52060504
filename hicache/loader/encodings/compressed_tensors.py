"""The compressed-tensors formats. A module's own tensors show which one it has."""

from dataclasses import dataclass
from typing import Any

import torch

from hicache.errors import ConfigError
from hicache.kernels.forms import Quantised
from hicache.layout import ceil_div
from hicache.loader.encodings.floats import by_output, read_scales, scaled_bytes, scaled_fp4
from hicache.loader.encodings.integers import code_bits, even_groups, grouped_integers, unpack
from hicache.loader.encodings.module import Module

_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized", "mixed-precision"),
)


@dataclass(frozen=True)
class CompressedTensors:
    block: tuple[int, ...]

    @staticmethod
    def of(config: dict[str, Any]) -> "CompressedTensors":
        groups = list((config.get("config_groups") or {}).values())
        for name in [config["format"], *(group.get("format") or config["format"] for group in groups)]:
            if name not in _FORMATS:
                raise ConfigError(
                    f"the compressed-tensors format {name!r} is not supported; these are: {', '.join(_FORMATS)}"
                )
        if config.get("transform_config") or (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
            raise ConfigError("compressed-tensors with transforms or sparse storage is not supported")
        blocks = {tuple(block) for group in groups if (block := (group.get("weights") or {}).get("block_structure"))}
        return CompressedTensors(blocks.pop() if len(blocks) == 1 else ())

    def decode(self, module: Module) -> Quantised | None:
        if not module.has("weight_scale"):
            return None
        if module.has("weight_global_scale"):
            return scaled_fp4(module, "weight_packed", 1 / read_scales(module, "weight_global_scale").float())
        if module.has("weight_shape"):
            return _packed_integers(module)
        if module.has("weight_packed"):
            return scaled_fp4(module, "weight_packed", None)
        if module.has("weight_zero_point") and module.read("weight_zero_point", ()).float().any():
            raise module.error("weight_zero_point", "is supported only in the format pack-quantized")
        return scaled_bytes(module, "weight_scale", self.block)


def _packed_integers(module: Module) -> Quantised:
    module.read("weight_shape", ())  # read, so that it is passed on with the other tensors
    words = module.read("weight_packed", (torch.int32,), (module.outputs, None))
    bits, zeros = code_bits(module, "weight_packed", words.shape[1]), None
    scales = by_output(module, "weight_scale", read_scales(module, "weight_scale"))
    if module.has("weight_zero_point"):
        shape = (ceil_div(module.outputs * bits, 32), len(scales))
        zeros = unpack(module.read("weight_zero_point", (torch.int32,), shape), bits, module.outputs).T
    groups = even_groups(module, "weight_scale", len(scales))
    if module.has("weight_g_idx"):
        groups = module.read("weight_g_idx", (torch.int32, torch.int64), (module.inputs,))
    return grouped_integers(
        module, bits, lambda rows: unpack(words[rows].T, bits, module.inputs), scales, zeros, groups
    )
