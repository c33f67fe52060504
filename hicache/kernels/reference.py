"""The kernel interface in plain float32 torch: slow, and the measure of every other back end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch.nn import functional

from hicache.kernels.forms import Quantised
from hicache.kernels.interface import (
    Activation,
    Attention,
    Experts,
    Forward,
    Linear,
    LowRank,
    Norm,
    Span,
    Step,
    StepLimits,
    StepOutput,
)
from hicache.layout import BLOCK_TOKENS, PageLayout


@dataclass
class Parts:
    weights: list[tuple[torch.Tensor, torch.Tensor | None]]  # each with its bias
    adapters: dict[int | None, LowRank | None] = field(default_factory=dict)


class ReferenceBackend:
    numerics = "reference-1"

    def __init__(self, kv_dtype: torch.dtype = torch.float16) -> None:
        self.kv_dtype = kv_dtype

    def pack(self, *parts: Linear) -> Parts:
        return Parts([_as_floats(part) for part in parts])

    def pack_experts(self, experts: Sequence[Linear]) -> Parts:
        return self.pack(*experts)

    def place(self, vector: torch.Tensor) -> torch.Tensor:
        return vector.to(torch.float32, copy=True)

    def rewrite(self, matrix: Parts, index: int, part: Linear) -> None:
        matrix.weights[index] = _as_floats(part)

    def keeps(self, dtype: torch.dtype) -> bool:
        return dtype == torch.float32

    def unpack(self, matrix: Parts, index: int) -> torch.Tensor:
        return matrix.weights[index][0].clone()

    def adapt(self, matrix: Parts, slot: int, change: LowRank | None) -> None:
        matrix.adapters[slot] = change

    def change(self, work: Callable[[], None]) -> None:
        work()

    def prepare(self, forward: Forward[Parts], layout: PageLayout, pages: torch.Tensor, limits: StepLimits) -> Step:
        def step(spans: Sequence[Span]) -> StepOutput:
            passes = [_SpanOps(span, layout, pages) for span in spans]
            logits = torch.cat([forward(ops) for ops in passes])
            return StepOutput(logits, torch.tensor([ops.finite for ops in passes]), lambda i: passes[i].states)

        return step

    def close(self) -> None:
        pass


def _as_floats(part: Linear) -> tuple[torch.Tensor, torch.Tensor | None]:
    weight = part.weight.dense() if isinstance(part.weight, Quantised) else part.weight.float()
    return weight, None if part.bias is None else part.bias.float()


class _SpanOps:
    """Operations on one span's rows."""

    def __init__(self, span: Span, layout: PageLayout, pages: torch.Tensor) -> None:
        self._span = span
        self._layout = layout
        self._blocks = layout.blocks(pages)
        self.finite = True
        self.states = torch.empty(0)

    def embed(self, table: Parts) -> torch.Tensor:
        return table.weights[0][0][self._span.tokens]

    def embed_positions(self, table: Parts) -> torch.Tensor:
        return table.weights[0][0][self._span.start : self._span.end]

    def scale(self, x: torch.Tensor, factor: float) -> torch.Tensor:
        return x * factor

    def add(self, residual: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        return residual + x

    def normalise(self, x: torch.Tensor, norm: Norm) -> torch.Tensor:
        if norm.bias is None:
            return functional.rms_norm(x, norm.weight.shape, norm.weight, norm.epsilon)
        return functional.layer_norm(x, norm.weight.shape, norm.weight, norm.bias, norm.epsilon)

    def linear(self, x: torch.Tensor, matrix: Parts) -> torch.Tensor:
        out = torch.cat([functional.linear(x, *part) for part in matrix.weights], dim=-1)
        change = matrix.adapters.get(self._span.adapter)
        return out + x @ change.down.T @ change.up.T if change else out

    def add_linear(self, residual: torch.Tensor, x: torch.Tensor, matrix: Parts) -> torch.Tensor:
        return residual + self.linear(x, matrix)

    def activate(self, x: torch.Tensor, activation: Activation) -> torch.Tensor:
        x, factor = x.chunk(2, dim=-1) if activation.gated else (x, torch.tensor(1.0))
        return (functional.silu(x) if activation.kind == "silu" else functional.gelu(x, approximate="tanh")) * factor

    def add_experts(
        self, residual: torch.Tensor, x: torch.Tensor, scores: torch.Tensor, experts: Experts[Parts]
    ) -> torch.Tensor:
        shares, chosen = scores.softmax(1).topk(experts.active)
        shares = shares / shares.sum(1, keepdim=True) if experts.renormalises else shares
        for index, down in enumerate(experts.down.weights):
            gate_up = self.linear(x, Parts([experts.gate.weights[index], experts.up.weights[index]]))
            result = functional.linear(self.activate(gate_up, experts.activation), *down)
            residual = residual + (shares * (chosen == index)).sum(1, keepdim=True) * result
        return residual

    def attend(self, qkv: torch.Tensor, attention: Attention) -> torch.Tensor:
        span, layout = self._span, self._layout
        heads = qkv.unflatten(1, (-1, layout.head_dim))  # [rows, heads, head_dim]
        queries, keys, values = heads.split([attention.heads, layout.kv_heads, layout.kv_heads], dim=1)
        rotations = attention.rope.rotations(span.end)[span.start :, None]
        query_norm, key_norm = attention.head_norms or (None, None)
        queries, keys = self._rotate(queries, query_norm, rotations), self._rotate(keys, key_norm, rotations)
        keys, values = self._append(attention.layer, keys, values)
        distance = torch.arange(span.start, span.end)[:, None] - torch.arange(span.end)
        visible = (distance >= 0) & (distance < (attention.window or span.end))
        attended = functional.scaled_dot_product_attention(
            queries.transpose(0, 1),
            keys.transpose(0, 1),
            values.transpose(0, 1),
            visible,
            scale=attention.scale,
            enable_gqa=True,
        )
        return attended.transpose(0, 1).flatten(1)

    def last_rows(self, x: torch.Tensor) -> torch.Tensor:
        return x[len(x) - self._span.logit_rows :]

    def report(self, states: torch.Tensor) -> None:
        self.states = states

    def _rotate(self, x: torch.Tensor, norm: Norm | None, rotations: torch.Tensor) -> torch.Tensor:
        cos, sin = rotations.chunk(2, dim=-1)
        pairs = cos.shape[-1]
        low, high, still = (self.normalise(x, norm) if norm else x).tensor_split([pairs, 2 * pairs], dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin, still], dim=-1)

    def _append(self, layer: int, keys: torch.Tensor, values: torch.Tensor) -> list[torch.Tensor]:
        """Write the span's KV; return the whole sequence's, [tokens, kv_heads, head_dim]."""
        span, layout = self._span, self._layout
        blocks, size = self._blocks[:, :, layer], BLOCK_TOKENS * layout.head_dim
        stores = (  # each [pages, kv_heads, blocks, tokens, head_dim]
            blocks[..., :size].unflatten(-1, (-1, BLOCK_TOKENS)).mT,
            blocks[..., size : 2 * size].unflatten(-1, (BLOCK_TOKENS, -1)),
        )
        positions = torch.arange(span.end)
        page = torch.tensor(span.pages)[positions // layout.page_size]
        block, token = positions % layout.page_size // BLOCK_TOKENS, positions % BLOCK_TOKENS
        new, everything = ((page[start:], slice(None), block[start:], token[start:]) for start in (span.start, 0))
        sequence = []
        for half, (store, rows) in enumerate(zip(stores, (keys, values), strict=True)):
            if layout.is_quantised:
                scales = blocks[..., 2 * size :].view(torch.float32).chunk(2, dim=-1)[half]
                scales[new] = rows.abs().amax(-1) / 127
                store[new] = (rows / scales[new][..., None]).nan_to_num().round().to(torch.int8)
                sequence.append(store[everything] * scales[everything][..., None])
            else:
                store[new] = rows.to(layout.dtype)
                sequence.append(store[everything].float())
            self.finite &= bool(sequence[-1].isfinite().all())
        return sequence
