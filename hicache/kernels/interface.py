"""What a model may ask of a back end.

`Matrix` is a back end's packed weight and `Rows` its activations, one row for each token.
A model passes both around without looking inside.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import torch

from hicache.layout import PageLayout

Rows = TypeVar("Rows")
Matrix = TypeVar("Matrix")
Matrix_co = TypeVar("Matrix_co", covariant=True)
Matrix_contra = TypeVar("Matrix_contra", contravariant=True)


@dataclass(frozen=True, slots=True)
class Span:
    """Consecutive tokens of one sequence, to compute in one step."""

    tokens: list[int]  # ~i stands for the i-th token drawn by the step before, where steps overlap
    start: int  # the position of tokens[0]
    pages: list[int]  # the sequence's page table, at least as far as the span reaches
    logit_rows: int  # how many of its last tokens need logits

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


@dataclass(frozen=True)
class StepLimits:
    tokens: int
    sequences: int
    context_tokens: int

    @property
    def logit_rows(self) -> int:
        """Fewer than tokens, since each is as wide as the vocabulary."""
        return max(self.sequences, min(self.tokens, 128))


@dataclass(frozen=True)
class Linear:
    """A projection as checkpoints hold it."""

    weight: torch.Tensor  # [outputs, inputs]
    bias: torch.Tensor | None = None

    @staticmethod
    def stack(*parts: "Linear") -> "Linear":
        """One projection whose outputs are those of the parts, side by side."""
        biases = [part.bias for part in parts if part.bias is not None]
        return Linear(torch.cat([part.weight for part in parts]), torch.cat(biases) if biases else None)


@dataclass(frozen=True, eq=False)
class Norm:
    weight: torch.Tensor  # [width], float32
    epsilon: float


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # radians for each position, one for each pair of dimensions
    magnitude: float = 1.0

    def rotations(self, positions: int) -> torch.Tensor:
        """[positions, head_dim]: cosines, then sines."""
        # Angles are rounded to float32 as in training. Taking cosines in float64 keeps
        # a position's values from depending on the length of the table.
        angles = torch.outer(torch.arange(positions, dtype=torch.float32), torch.tensor(self.frequencies)).double()
        return (torch.cat([angles.cos(), angles.sin()], dim=1) * self.magnitude).float()


@dataclass(frozen=True)
class Attention:
    layer: int
    heads: int
    rope: Rope
    window: int | None = None  # a token sees this many tokens, itself included; KV is kept for all
    query_norm: Norm | None = None
    key_norm: Norm | None = None


@dataclass(frozen=True)
class StepOutput:
    """Valid until the next step."""

    logits: torch.Tensor  # [logit rows of each span in turn, vocabulary], float32
    finite: torch.Tensor  # [spans]: whether all the KV that the span wrote is finite
    states: Callable[[int], torch.Tensor]  # for a span's index: [its tokens, width], as given to `report`


class Ops(Protocol[Rows, Matrix_contra]):
    """Operations on the rows of the current step."""

    def embed(self, table: Matrix_contra) -> Rows: ...

    def rms_norm(self, x: Rows, norm: Norm) -> Rows: ...

    def linear(self, x: Rows, matrix: Matrix_contra) -> Rows: ...

    def add_linear(self, residual: Rows, x: Rows, matrix: Matrix_contra) -> Rows:
        """residual + linear(x); may overwrite `residual`."""

    def gated_linear(self, x: Rows, matrix: Matrix_contra) -> Rows:
        """silu(gate(x)) * up(x), for a matrix from `pack_gated`."""

    def attend(self, qkv: Rows, attention: Attention) -> Rows:
        """Rotate, write K and V to their pages, and attend causally to what the pages hold."""

    def last_rows(self, x: Rows) -> Rows:
        """The rows that need logits."""

    def report(self, states: Rows) -> None:
        """Make these the step's `states`."""


class Forward(Protocol[Matrix_co]):
    def __call__(self, ops: Ops[Rows, Matrix_co]) -> Rows: ...


Step = Callable[[Sequence[Span]], StepOutput]


class Backend(Protocol[Matrix]):
    numerics: str  # part of every page key: change it only if earlier KV was wrong
    kv_dtype: torch.dtype

    def pack(self, linear: Linear) -> Matrix: ...

    def pack_gated(self, gate: Linear, up: Linear) -> Matrix: ...

    def prepare(self, forward: Forward[Matrix], layout: PageLayout, pages: torch.Tensor, limits: StepLimits) -> Step:
        """Bind a forward pass to the device pool's memory."""

    def close(self) -> None: ...
