"""Small forward passes that any back end can run."""

import random
from collections.abc import Callable
from dataclasses import dataclass

import torch

from hicache.kernels.interface import Attention, Linear, Norm, Rope, Span, StepLimits
from hicache.layout import PageLayout

LIMITS = StepLimits(tokens=320, sequences=320, context_tokens=1024)
POOL_PAGES = 200
TOKENS = 64  # each stands for one random row
WIDTH = 83  # fits no vector


@dataclass
class Case:
    """`build(backend)` returns f(ops, x), whose last rows the step reports."""

    width: int
    build: Callable
    table: torch.Tensor | None = None
    kv_heads: int = 1
    head_dim: int = 16
    page_size: int = 16
    int8: bool = False

    def layout(self, dtype):
        return PageLayout(2, self.kv_heads, self.head_dim, self.page_size, torch.int8 if self.int8 else dtype)

    def forward(self, backend):
        table = backend.pack(Linear(random_tensor(TOKENS, self.width, seed=1) if self.table is None else self.table))
        body = self.build(backend)
        return lambda ops: ops.last_rows(body(ops, ops.embed(table)))


def attention_case(heads=6, kv_heads=2, head_dim=64, page_size=16, qk_norm=False, window=None, table=None, int8=False):
    rope = Rope(tuple(1000 ** (-2 * k / head_dim) for k in range(head_dim // 2)), magnitude=1.1)
    norms = [Norm(random_tensor(head_dim, seed=seed), 1e-3) for seed in (4, 5) if qk_norm]
    attention, width = Attention(1, heads, rope, window, *norms), (heads + 2 * kv_heads) * head_dim
    return Case(width, lambda _: lambda ops, x: ops.attend(x, attention), table, kv_heads, head_dim, page_size, int8)


def bind(backend, case):
    """A step and its pages in RAM, which start as NaN."""
    layout = case.layout(backend.kv_dtype)
    pages = torch.zeros((POOL_PAGES + 1, layout.page_bytes), dtype=torch.uint8)[:-1]
    step = backend.prepare(case.forward(backend), layout, pages, LIMITS)
    return step, pages.fill_(255)


def assert_same_pages(layout, written, expected, tolerance):
    """Both [pages, page_bytes]. int8 codes may differ by one, where a value lay near a half."""
    written, expected, size = layout.blocks(written), layout.blocks(expected), 32 * layout.head_dim
    if layout.is_quantised:
        assert (written[..., :size].int() - expected[..., :size].int()).abs().max() <= 1
        written, expected = (blocks[..., size:].view(torch.float32) for blocks in (written, expected))
    torch.testing.assert_close(written.float(), expected.float(), atol=tolerance, rtol=tolerance, equal_nan=True)


def random_tensor(*shape, seed, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def projection(outputs, seed, dtype=torch.bfloat16, scale=0.2, inputs=WIDTH):
    return Linear(scale * random_tensor(outputs, inputs, seed=seed, dtype=dtype), random_tensor(outputs, seed=seed))


def single_rows(count):
    return [Span([row % TOKENS], 0, [0], True) for row in range(count)]


def sequence(length, seed):
    """Tokens, and scattered pages of its own."""
    generator = random.Random(seed)
    return generator.choices(range(TOKENS), k=length), generator.sample(range(seed * 50, seed * 50 + 50), 50)


def span(tokens, pages, start, end):
    return Span(tokens[start:end], start, pages, True)
