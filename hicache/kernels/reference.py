"""The kernel interface in plain float32 torch: slow, and the measure of every other back end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain

import numpy as np
import torch
from torch.nn import functional

from hicache.kernels.forms import Quantised
from hicache.kernels.interface import (
    L2_EPSILON,
    Activation,
    Attention,
    DeltaRule,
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
from hicache.layout import BLOCK_TOKENS, LINE_FLOATS, PageLayout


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
        self._pages = pages
        self.finite = True
        self.states = torch.empty(0)

    def embed(self, table: Parts) -> torch.Tensor:
        return table.weights[0][0][self._span.tokens]

    def embed_positions(self, table: Parts) -> torch.Tensor:
        return table.weights[0][0][self._span.start : self._span.end]

    def scale(self, x: torch.Tensor, factor: float | torch.Tensor) -> torch.Tensor:
        return x * factor

    def multiply(self, x: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
        return x * factors

    def take(self, x: torch.Tensor, columns: tuple[range, ...]) -> torch.Tensor:
        return x[:, list(chain(*columns))]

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
        if activation.limit:
            x, factor = x.clamp(max=activation.limit), factor.clamp(-activation.limit, activation.limit)
        values = {
            "silu": functional.silu(activation.slope * x) / activation.slope,
            "gelu": functional.gelu(x, approximate="tanh"),
            "sigmoid": x.sigmoid(),
            "tanh": (activation.slope * x).tanh() / activation.slope,
        }
        return values[activation.kind] * (factor + activation.shift)

    def add_experts(
        self, residual: torch.Tensor, x: torch.Tensor, scores: torch.Tensor, experts: Experts[Parts]
    ) -> torch.Tensor:
        shares, chosen = scores.softmax(1).topk(experts.active)
        shares = shares / shares.sum(1, keepdim=True) if experts.renormalises else shares
        shares = shares if experts.scales is None else shares * experts.scales[chosen]
        for index, down in enumerate(experts.down.weights):
            gate_up = self.linear(x, Parts([experts.gate.weights[index], experts.up.weights[index]]))
            result = functional.linear(self.activate(gate_up, experts.activation), *down)
            residual = residual + (shares * (chosen == index)).sum(1, keepdim=True) * result
        return residual

    def attend(self, qkv: torch.Tensor, attention: Attention) -> torch.Tensor:
        span, layout = self._span, self._layout.part_of(attention.layer).layout
        heads = qkv.unflatten(1, (-1, layout.head_dim))  # [rows, heads, head_dim]
        kinds = list(heads.split([attention.heads] + [layout.kv_heads] * 2 * attention.writes, dim=1))
        kinds[: len(attention.head_norms)] = map(self.normalise, kinds, attention.head_norms)
        kinds[:2] = (_rotate(x, attention.rope.rotations(span.end)[span.start :, None]) for x in kinds[:2])
        keys, values = (
            x.repeat_interleave(attention.heads // layout.kv_heads, 1) for x in self._append(attention.layer, kinds[1:])
        )
        positions, (growth, period) = torch.arange(span.start, span.end)[:, None], attention.growth
        scale = (attention.scale or layout.head_dim**-0.5) * (1 + growth * (positions // period).log1p())
        distance = positions - torch.arange(span.end)
        visible = (distance >= 0) & (distance < (attention.window or span.end))
        scores = (torch.einsum("qhd,khd->hqk", kinds[0], keys) * scale).masked_fill(~visible, -torch.inf)
        totals = scores.logsumexp(2, keepdim=True)
        totals = totals if attention.sinks is None else totals.logaddexp(attention.sinks[:, None, None])
        return torch.einsum("hqk,khd->qhd", (scores - totals).exp(), values).flatten(1)

    def recur(self, x: torch.Tensor, rule: DeltaRule) -> torch.Tensor:
        span, shape, floats = self._span, rule.shape, self._pages.view(torch.float32)
        keys_width, values_width = shape.key_heads * shape.key_dim, shape.value_heads * shape.value_dim
        inputs, gates, strengths, steps = x.split(
            [shape.channels, values_width, shape.value_heads, shape.value_heads], 1
        )
        # The state lies in the layer's lines, though not in the order that the kernels use.
        sizes = [(shape.taps - 1) * shape.channels, values_width * shape.key_dim]
        page, place = divmod(
            rule.first_line * LINE_FLOATS + np.arange(sum(sizes)), self._layout.page_lines * LINE_FLOATS
        )
        kept = floats[np.array(span.state.pages)[page], place] if span.state and span.start else torch.zeros(sum(sizes))
        history, state = kept.split(sizes)
        inputs, state = (
            torch.cat([history.view(-1, shape.channels), inputs]),
            state.view(shape.value_heads, shape.key_dim, -1),
        )
        mixed = functional.silu((inputs.unfold(0, shape.taps, 1) * rule.convolution.view(shape.taps, -1).T).sum(2))
        both, values = mixed[:, : 2 * keys_width].unflatten(1, (-1, shape.key_dim)), mixed[:, 2 * keys_width :]
        both = both / (both.square().sum(2, keepdim=True) + L2_EPSILON).sqrt()
        queries, keys = both.repeat_interleave(shape.value_heads // shape.key_heads, 1)[..., None].chunk(2, 1)
        decays, answers = (-rule.decay_rates * functional.softplus(steps + rule.step_biases)).exp(), []
        for row, value in enumerate(values.unflatten(1, (shape.value_heads, 1, -1))):
            state = state * decays[row, :, None, None]
            state = state + keys[row] * (value - keys[row].mT @ state) * strengths[row, :, None, None].sigmoid()
            answers.append((queries[row].mT @ state)[:, 0] / shape.key_dim**0.5)
            for position, pages in span.state.saves if span.state else ():
                if position == span.start + row + 1:
                    floats[np.array(pages)[page], place] = torch.cat(
                        [inputs[row + 1 : row + shape.taps].flatten(), state.flatten()]
                    )
        self.finite &= bool(state.isfinite().all())
        return self.normalise(torch.stack(answers), rule.norm).flatten(1) * functional.silu(gates)

    def last_rows(self, x: torch.Tensor) -> torch.Tensor:
        return x[len(x) - self._span.logit_rows :]

    def report(self, states: torch.Tensor) -> None:
        self.states = states

    def _append(self, layer: int, keys_and_values: list[torch.Tensor]) -> list[torch.Tensor]:
        """Write the span's KV, if it has any; return the whole sequence's, [tokens, kv_heads, head_dim]."""
        span, (_, layout, first_layer, start_bytes) = self._span, self._layout.part_of(layer)
        blocks = layout.blocks(self._pages[:, start_bytes : start_bytes + layout.page_bytes])[:, :, layer - first_layer]
        size = BLOCK_TOKENS * layout.head_dim
        stores = (  # each [pages, kv_heads, blocks, tokens, head_dim]
            blocks[..., :size].unflatten(-1, (-1, BLOCK_TOKENS)).mT,
            blocks[..., size : 2 * size].unflatten(-1, (BLOCK_TOKENS, -1)),
        )
        positions = torch.arange(span.end)
        page = torch.tensor(span.pages)[positions // layout.page_size]
        block, token = positions % layout.page_size // BLOCK_TOKENS, positions % BLOCK_TOKENS
        new, everything = (
            (page[start:], slice(None), block[start:], token[start:]) for start in (span.start + span.unwritten_rows, 0)
        )
        scales = blocks[..., 2 * size :].view(torch.float32).chunk(2, dim=-1) if layout.is_quantised else ()
        for half, rows in enumerate(rows[span.unwritten_rows :] for rows in keys_and_values):
            if scales:
                scales[half][new] = rows.abs().amax(-1) / 127
                rows = (rows / scales[half][new][..., None]).nan_to_num().round()
            stores[half][new] = rows.to(layout.dtype)
        sequence = [
            store[everything].float() * (scales[half][everything][..., None] if scales else 1)
            for half, store in enumerate(stores)
        ]
        self.finite &= all(rows.isfinite().all() for rows in sequence)
        return sequence


def _rotate(x: torch.Tensor, rotations: torch.Tensor) -> torch.Tensor:
    cos, sin = rotations.chunk(2, dim=-1)
    pairs = cos.shape[-1]
    low, high, still = x.tensor_split([pairs, 2 * pairs], dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, still], dim=-1)
