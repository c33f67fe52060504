"""The forms that a weight takes in memory: plain floats, or grouped codes.

Every encoding decodes, with no rounding, to

    weight = level(code) * product(scales) + product(offsets)

where each scale and offset is shared by a run of inputs. The kernels read codes packed into slabs:

    slab  = for `width` outputs and `slab_inputs` inputs: its blocks, then its scales, then its offsets
    block = 32 inputs as [bits, width, 2] 16-bit words: one stream of bits for the even inputs, one for the odd
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal, NamedTuple

import torch

from hicache.layout import round_up

BLOCK_INPUTS = 32
BLOCK_PAIRS = BLOCK_INPUTS // 2

_MAX_SLAB_INPUTS = 256
_CHUNK_WEIGHTS = 1 << 20  # decoded at a time, which bounds the temporaries and keeps them in cache

Levels = Literal["signed", "unsigned", "e4m3"] | tuple[float, ...]  # or a table, for 4-bit codes


class Factor(NamedTuple):
    dtype: torch.dtype
    span: int  # how many inputs share one value


@dataclass(frozen=True)
class CodeFormat:
    """All that a kernel is compiled for."""

    bits: int
    levels: Levels
    scales: tuple[Factor, ...]
    offsets: tuple[Factor, ...]

    @property
    def factors(self) -> tuple[Factor, ...]:
        return self.scales + self.offsets

    @property
    def is_integer(self) -> bool:
        return self.levels in ("signed", "unsigned")

    @property
    def slab_inputs(self) -> int:
        return max(BLOCK_INPUTS, *(factor.span for factor in self.factors))

    def factor_starts(self, width: int) -> list[int]:
        """Where in a slab each factor starts, in bytes, and where the last ends."""
        sizes = [self.slab_inputs // span * width * dtype.itemsize for dtype, span in self.factors]
        return list(accumulate(sizes, initial=self.slab_inputs * width * self.bits // 8))

    def slab_bytes(self, width: int) -> int:
        return round_up(self.factor_starts(width)[-1], 2 * width)  # keeps the words aligned to whole vectors


class Codes(NamedTuple):
    """Some of a weight's outputs. They come last in each tensor, so that bit operations run along them."""

    codes: torch.Tensor  # [inputs, outputs], uint8
    scales: tuple[torch.Tensor, ...]  # each [inputs / span, outputs]
    offsets: tuple[torch.Tensor, ...] = ()


@dataclass(frozen=True, eq=False)
class Quantised:
    """A weight that is decoded a few outputs at a time."""

    shape: tuple[int, int]  # outputs, inputs
    bits: int
    levels: Levels
    decode: Callable[[slice], Codes]
    order: torch.Tensor | None = None  # for each row of the codes, the input that it multiplies

    @functools.cached_property
    def format(self) -> CodeFormat:
        _, *kinds = self.decode(slice(0, 1))
        scales, offsets = (
            tuple(Factor(values.dtype, math.gcd(self.shape[1] // len(values), _MAX_SLAB_INPUTS)) for values in kind)
            for kind in kinds
        )
        return CodeFormat(self.bits, self.levels, scales, offsets)

    @property
    def fits_slabs(self) -> bool:
        return self.shape[1] % BLOCK_INPUTS == 0 and all(factor.span >= BLOCK_PAIRS for factor in self.format.factors)

    def chunks(self) -> Iterator[tuple[slice, Codes]]:
        outputs, inputs = self.shape
        step = round_up(_CHUNK_WEIGHTS // inputs + 1, 64)
        for start in range(0, outputs, step):
            rows = slice(start, min(start + step, outputs))
            yield rows, self.decode(rows)

    def values(self, codes: Codes) -> torch.Tensor:
        """[outputs, inputs], float32."""

        def product(factors: tuple[torch.Tensor, ...]) -> torch.Tensor:
            return functools.reduce(torch.mul, (_spread(values.float(), self.shape[1]) for values in factors))

        values = self._level_table()[codes.codes.int()] * product(codes.scales)
        values = values + product(codes.offsets) if codes.offsets else values
        return (values if self.order is None else values[self.order.argsort()]).T

    def dense(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        weight = torch.empty(self.shape, dtype=dtype)
        for rows, codes in self.chunks():
            weight[rows] = self.values(codes)
        return weight

    def pack(self, slabs: torch.Tensor, width: int) -> None:
        """Fill [panels of `width` outputs, slabs, slab bytes]."""
        starts = self.format.factor_starts(width)
        for rows, (codes, scales, offsets) in self.chunks():
            target = slabs[rows.start // width : round_up(rows.stop, width) // width]
            words = target[..., : starts[0]].view(torch.int32)
            _fill(words, _interleave(codes, self.bits), width)
            for (dtype, span), values, start, end in zip(
                self.format.factors, scales + offsets, starts[:-1], starts[1:], strict=True
            ):
                _fill(target[..., start:end].view(dtype), _spread(values, self.shape[1] // span), width)

    def _level_table(self) -> torch.Tensor:
        codes = torch.arange(1 << self.bits)
        match self.levels:
            case "unsigned":
                return codes.float()
            case "signed":
                return (codes - (codes >> (self.bits - 1) << self.bits)).float()
            case "e4m3":
                return codes.to(torch.uint8).view(torch.float8_e4m3fn).float()
        return torch.tensor(self.levels)


Weight = torch.Tensor | Quantised  # [outputs, inputs]
Form = torch.dtype | CodeFormat


def form_of(weight: Weight) -> Form:
    return weight.format if isinstance(weight, Quantised) else weight.dtype


def order_of(weight: Weight) -> torch.Tensor | None:
    return weight.order if isinstance(weight, Quantised) else None


def same_order(left: torch.Tensor | None, right: torch.Tensor | None) -> bool:
    return left is right if left is None or right is None else torch.equal(left, right)


def is_finite(weight: Weight) -> bool:
    if isinstance(weight, Quantised):
        return all(is_finite(weight.values(codes)) for _, codes in weight.chunks())
    return not weight.numel() or all(math.isfinite(end) for end in weight.aminmax())


def _spread(values: torch.Tensor, count: int) -> torch.Tensor:
    return values if len(values) == count else values.repeat_interleave(count // len(values), dim=0)


def _interleave(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """[inputs, outputs] codes to [blocks * bits, outputs] pairs of words."""
    outputs = codes.shape[1]
    if bits == 8:
        streams = codes.view(-1, BLOCK_PAIRS, 2, outputs)
    else:
        eights = codes.view(-1, 8, 2, outputs)  # eight codes fill whole bytes
        streams = codes.new_zeros(len(eights), bits, 2, outputs)
        for index in range(8):
            byte, shift = divmod(index * bits, 8)
            streams[:, byte] |= eights[:, index] << shift
            if shift + bits > 8:
                streams[:, byte + 1] |= eights[:, index] >> (8 - shift)
    (even_low, odd_low), (even_high, odd_high) = streams.view(-1, 2, 2, outputs).permute(1, 2, 0, 3)
    words = even_low.int()
    for shift, part in ((8, even_high), (16, odd_low), (24, odd_high)):
        words.add_(part.int(), alpha=1 << shift)
    return words


def _fill(target: torch.Tensor, values: torch.Tensor, width: int) -> None:
    """Copy [slabs * count, outputs] into [panels, slabs, count * width]."""
    if padding := -values.shape[1] % width:
        values = torch.nn.functional.pad(values, (0, padding))
    panels, slabs, _ = target.shape
    target.unflatten(2, (-1, width)).copy_(values.reshape(slabs, -1, panels, width).permute(2, 0, 1, 3))
