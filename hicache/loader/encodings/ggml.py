"""The block types of GGUF files. A weight of type Q4_K is the bytes of its rows, named `<module>.Q4_K`.

A decoder takes [blocks, bytes of a block, outputs], and returns tensors that are [blocks, count, outputs].
"""

from collections.abc import Callable
from dataclasses import dataclass

import gguf
import torch

from hicache.kernels.forms import Codes, Levels, Quantised
from hicache.loader.encodings.floats import FP4_LEVELS
from hicache.loader.encodings.module import Module

_IQ4_LEVELS = tuple(map(float, gguf.quants.IQ4_NL.kvalues))


def _fields(data: torch.Tensor, bits: int, run: int) -> torch.Tensor:
    """Each run of bytes gives the lowest field of every byte, then the next field of every byte, and so on."""
    runs = data.unflatten(1, (-1, run))
    return torch.stack([runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], dim=2).flatten(1, 3)


def _half(data: torch.Tensor) -> torch.Tensor:
    return (data[:, :1].short() | data[:, 1:].short() << 8).view(torch.float16)


def _small(values: torch.Tensor) -> torch.Tensor:
    return values.view(torch.int8)


def _q8_0(block: torch.Tensor) -> Codes:
    return Codes(block[:, 2:], (_half(block[:, :2]),))


def _iq4_nl(block: torch.Tensor) -> Codes:
    return Codes(_fields(block[:, 2:], 4, 16), (_half(block[:, :2]),))


def _q4_0(block: torch.Tensor) -> Codes:
    # Here and below, flipping the top bit turns a code centred on half its range into a signed one.
    return Codes(_fields(block[:, 2:] ^ 0x88, 4, 16), (_half(block[:, :2]),))


def _q4_1(block: torch.Tensor) -> Codes:
    return Codes(_fields(block[:, 4:], 4, 16), (_half(block[:, :2]),), (_half(block[:, 2:4]),))


def _q5_0(block: torch.Tensor) -> Codes:
    scale, high, low = block.split([2, 4, 16], 1)
    return Codes(_fields(low, 4, 16) | _fields(~high, 1, 1) << 4, (_half(scale),))


def _q5_1(block: torch.Tensor) -> Codes:
    scale, offset, high, low = block.split([2, 2, 4, 16], 1)
    return Codes(_fields(low, 4, 16) | _fields(high, 1, 1) << 4, (_half(scale),), (_half(offset),))


def _q2_k(block: torch.Tensor) -> Codes:
    steps, codes, scale, minimum = block.split([16, 64, 2, 2], 1)
    return Codes(_fields(codes, 2, 32), (_half(scale), _small(steps & 15)), (-_half(minimum), _small(steps >> 4)))


def _q3_k(block: torch.Tensor) -> Codes:
    high, low, low_steps, high_steps, scale = block.split([32, 64, 8, 4, 2], 1)
    steps = _small(_fields(low_steps, 4, 8) | _fields(high_steps, 2, 4) << 4) - 32
    return Codes(_fields(low, 2, 32) | _fields(~high, 1, 32) << 2, (_half(scale), steps))


def _with_six_bit_steps(codes: torch.Tensor, block: torch.Tensor) -> Codes:
    scale, minimum, steps, minimum_steps, shared = block[:, :16].split([2, 2, 4, 4, 4], 1)
    steps = torch.cat([steps & 63, shared & 15 | steps >> 6 << 4], dim=1)
    minimum_steps = torch.cat([minimum_steps & 63, shared >> 4 | minimum_steps >> 6 << 4], dim=1)
    return Codes(codes, (_half(scale), _small(steps)), (-_half(minimum), _small(minimum_steps)))


def _q4_k(block: torch.Tensor) -> Codes:
    return _with_six_bit_steps(_fields(block[:, 16:], 4, 32), block)


def _q5_k(block: torch.Tensor) -> Codes:
    return _with_six_bit_steps(_fields(block[:, 48:], 4, 32) | _fields(block[:, 16:48], 1, 32) << 4, block)


def _q6_k(block: torch.Tensor) -> Codes:
    low, high, steps, scale = block.split([128, 64, 16, 2], 1)
    return Codes(_fields(low, 4, 64) | _fields(high ^ 0xAA, 2, 32) << 4, (_half(scale), _small(steps)))


def _iq4_xs(block: torch.Tensor) -> Codes:
    scale, high_steps, low_steps, codes = block.split([2, 2, 4, 128], 1)
    steps = _small(_fields(low_steps, 4, 1) | _fields(high_steps, 2, 1) << 4) - 32
    return Codes(_fields(codes, 4, 16), (_half(scale), steps))


def _mxfp4(block: torch.Tensor) -> Codes:
    return Codes(_fields(block[:, 1:], 4, 16), (block[:, :1].view(torch.float8_e8m0fnu).bfloat16(),))


# The types that stay compact: the bits of a code, its levels, and the decoder.
COMPACT_TYPES: dict[str, tuple[int, Levels, Callable[[torch.Tensor], Codes]]] = {
    "Q8_0": (8, "signed", _q8_0),
    "Q4_0": (4, "signed", _q4_0),
    "Q4_1": (4, "unsigned", _q4_1),
    "Q5_0": (5, "signed", _q5_0),
    "Q5_1": (5, "unsigned", _q5_1),
    "Q2_K": (2, "unsigned", _q2_k),
    "Q3_K": (3, "signed", _q3_k),
    "Q4_K": (4, "unsigned", _q4_k),
    "Q5_K": (5, "unsigned", _q5_k),
    "Q6_K": (6, "signed", _q6_k),
    "IQ4_NL": (4, _IQ4_LEVELS, _iq4_nl),
    "IQ4_XS": (4, _IQ4_LEVELS, _iq4_xs),
    "MXFP4": (4, FP4_LEVELS, _mxfp4),
}


@dataclass(frozen=True)
class Ggml:
    def decode(self, module: Module) -> Quantised | None:
        if not (kind := next(filter(module.has, COMPACT_TYPES), None)):
            return None
        bits, levels, decode_blocks = COMPACT_TYPES[kind]
        block_inputs, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
        data = module.read(kind, (torch.uint8,), (module.outputs, module.inputs // block_inputs * block_bytes))

        def decode(rows: slice) -> Codes:
            codes, *factors = decode_blocks(data[rows].T.contiguous().unflatten(0, (-1, block_bytes)))
            return Codes(codes.flatten(0, 1), *(tuple(part.flatten(0, 1) for part in kind) for kind in factors))

        inputs = torch.arange(module.inputs)
        order = module.read("order", (torch.int64,), (module.inputs,)) if module.has("order") else inputs
        if not torch.equal(order.sort().values, inputs):
            raise module.error("order", "is no order of the inputs")
        return Quantised(module.shape, bits, levels, decode, None if torch.equal(order, inputs) else order)
