"""The kernel interface in plain float32 torch: slow, and the measure of every other back end."""

from collections.abc import Sequence

import torch
from torch.nn import functional

from hicache.kernels.interface import Attention, Forward, Linear, Norm, Span, Step, StepLimits, StepOutput
from hicache.layout import BLOCK_TOKENS, PageLayout


class ReferenceBackend:
    numerics = "reference-1"

    def __init__(self, kv_dtype: torch.dtype = torch.float16) -> None:
        self.kv_dtype = kv_dtype

    def pack(self, linear: Linear) -> Linear:
        return Linear(linear.weight.float(), None if linear.bias is None else linear.bias.float())

    def pack_gated(self, gate: Linear, up: Linear) -> Linear:
        return self.pack(Linear.stack(gate, up))

    def prepare(self, forward: Forward[Linear], layout: PageLayout, pages: torch.Tensor, limits: StepLimits) -> Step:
        def step(spans: Sequence[Span]) -> StepOutput:
            passes = [_SpanOps(span, layout, pages) for span in spans]
            logits = torch.cat([forward(ops) for ops in passes])
            return StepOutput(logits, torch.tensor([ops.finite for ops in passes]), lambda i: passes[i].states)

        return step

    def close(self) -> None:
        pass


class _SpanOps:
    """Operations on one span's rows."""

    def __init__(self, span: Span, layout: PageLayout, pages: torch.Tensor) -> None:
        self._span = span
        self._layout = layout
        self._blocks = layout.blocks(pages)
        self.finite = True
        self.states = torch.empty(0)

    def embed(self, table: Linear) -> torch.Tensor:
        return table.weight[self._span.tokens]

    def rms_norm(self, x: torch.Tensor, norm: Norm) -> torch.Tensor:
        return functional.rms_norm(x, norm.weight.shape, norm.weight, norm.epsilon)

    def linear(self, x: torch.Tensor, matrix: Linear) -> torch.Tensor:
        return functional.linear(x, matrix.weight, matrix.bias)

    def add_linear(self, residual: torch.Tensor, x: torch.Tensor, matrix: Linear) -> torch.Tensor:
        return residual + self.linear(x, matrix)

    def gated_linear(self, x: torch.Tensor, matrix: Linear) -> torch.Tensor:
        gate, up = self.linear(x, matrix).chunk(2, dim=-1)
        return functional.silu(gate) * up

    def attend(self, qkv: torch.Tensor, attention: Attention) -> torch.Tensor:
        span, layout = self._span, self._layout
        heads = qkv.unflatten(1, (-1, layout.head_dim))  # [rows, heads, head_dim]
        queries, keys, values = heads.split([attention.heads, layout.kv_heads, layout.kv_heads], dim=1)
        rotations = attention.rope.rotations(span.end)[span.start :, None]
        queries = self._rotate(queries, attention.query_norm, rotations)
        keys = self._rotate(keys, attention.key_norm, rotations)
        keys, values = self._append(attention.layer, keys, values)
        distance = torch.arange(span.start, span.end)[:, None] - torch.arange(span.end)
        visible = (distance >= 0) & (distance < (attention.window or span.end))
        attended = functional.scaled_dot_product_attention(
            queries.transpose(0, 1), keys.transpose(0, 1), values.transpose(0, 1), visible, enable_gqa=True
        )
        return attended.transpose(0, 1).flatten(1)

    def last_rows(self, x: torch.Tensor) -> torch.Tensor:
        return x[len(x) - self._span.logit_rows :]

    def report(self, states: torch.Tensor) -> None:
        self.states = states

    def _rotate(self, x: torch.Tensor, norm: Norm | None, rotations: torch.Tensor) -> torch.Tensor:
        low, high = (self.rms_norm(x, norm) if norm else x).chunk(2, dim=-1)
        cos, sin = rotations.chunk(2, dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)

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
