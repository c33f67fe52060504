"""Runs one small forward pass on a back end and on the reference."""

import random

import torch

from hicache.kernels.interface import Linear, Span, StepLimits
from hicache.layout import PageLayout

LIMITS = StepLimits(tokens=320, sequences=320, context_tokens=1024)
POOL_PAGES = 200
TOKENS = 64  # each stands for one random row


def random_tensor(*shape, seed, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def bind(backend, width, build, kv_heads=1, head_dim=16, page_size=16, table=None):
    """`build(backend)` returns f(ops, x), whose last rows the step reports. Pages start as NaN."""
    table = backend.pack(Linear(random_tensor(TOKENS, width, seed=1) if table is None else table))
    body = build(backend)
    layout = PageLayout(2, kv_heads, head_dim, page_size, backend.kv_dtype)
    pages = torch.zeros((POOL_PAGES + 1, layout.page_bytes), dtype=torch.uint8)[:-1]
    step = backend.prepare(lambda ops: ops.last_rows(body(ops, ops.embed(table))), layout, pages, LIMITS)
    pages.fill_(255)
    return step, pages


def single_rows(count):
    return [Span([row % TOKENS], 0, [0], True) for row in range(count)]


def sequence(length, seed):
    """Tokens, and scattered pages of its own."""
    generator = random.Random(seed)
    return generator.choices(range(TOKENS), k=length), generator.sample(range(seed * 50, seed * 50 + 50), 50)


def span(tokens, pages, start, end):
    return Span(tokens[start:end], start, pages, True)
