"""Small forward passes that any back end can run."""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from hicache.kernels.forms import Codes, Quantised
from hicache.kernels.interface import (
    Activation,
    Attention,
    DeltaRule,
    DeltaShape,
    Experts,
    Linear,
    LowRank,
    Norm,
    Rope,
    Span,
    StepLimits,
)
from hicache.layout import PageLayout, StateUse

LIMITS = StepLimits(tokens=320, sequences=320, context_tokens=1024)
POOL_PAGES = 200
TOKENS = 64  # each stands for one random row
WIDTH = 83  # fits no vector


@dataclass
class Case:
    """`build(backend)` returns f(ops, x), whose last rows the step reports."""

    width: int
    build: Callable
    table: torch.Tensor | Quantised | None = None
    kv_heads: int = 1
    head_dim: int = 16
    page_size: int = 16
    int8: bool = False
    mixed: bool = False  # whether the first layer, which no case uses, has another shape
    state_lines: int = 0

    def layout(self, dtype):
        layout = PageLayout(2, self.kv_heads, self.head_dim, self.page_size, torch.int8 if self.int8 else dtype)
        layout = replace(layout, state_lines=self.state_lines)
        return replace(layout, kv_heads=3, head_dim=16, tail=replace(layout, layers=1)) if self.mixed else layout

    def forward(self, backend):
        table = backend.pack(Linear(random_tensor(TOKENS, self.width, seed=1) if self.table is None else self.table))
        body = self.build(backend)
        return lambda ops: ops.last_rows(body(ops, ops.embed(table)))


def attention_case(
    heads=6,
    kv_heads=2,
    head_dim=64,
    page_size=16,
    qk_norm=False,
    window=None,
    table=None,
    int8=False,
    still=0,
    scale=None,
    newer=False,
):
    """`newer` adds sinks, a norm of the values, growing scores, shared KV and layers of two shapes."""
    rope = Rope(tuple(1000 ** (-2 * k / head_dim) for k in range((head_dim - still) // 2)), magnitude=1.1)

    def build(backend):
        norms = tuple(
            Norm(backend.place(random_tensor(head_dim, seed=seed)), 1e-3) for seed in (4, 5, 6)[: 2 + newer] if qk_norm
        )
        attention = Attention(1, heads, rope, window, norms, scale)
        if not newer:
            return lambda ops, x: ops.attend(x, attention)
        attention = replace(attention, sinks=backend.place(3 * random_tensor(heads, seed=7)), growth=(0.2, 50))
        reader = replace(attention, writes=False, head_norms=norms[:1])
        return lambda ops, x: ops.attend(ops.attend(x, attention), reader)

    return Case((heads + 2 * kv_heads) * head_dim, build, table, kv_heads, head_dim, page_size, int8, newer)


DELTA = DeltaShape(key_heads=2, key_dim=16, value_heads=4, value_dim=48, taps=4)


def delta_case(shape=DELTA, table=None, **layout):
    def build(backend):
        sizes = [shape.taps * shape.channels, shape.value_heads, shape.value_heads, shape.value_dim]
        convolution, rates, biases, weight = (
            backend.place(random_tensor(size, seed=seed)) for seed, size in enumerate(sizes)
        )
        rule = DeltaRule(shape, 5, convolution, (2 * rates - 3).exp(), biases, Norm(weight, 1e-3))
        return lambda ops, x: ops.recur(x, rule)

    width = shape.channels + shape.value_heads * (shape.value_dim + 2)
    return Case(width, build, table, **{"kv_heads": 2, "head_dim": 64} | layout, state_lines=5 + shape.state_lines)


def state_span(tokens, start, end, source, saves):
    """A state is named by a number, and lies on ten scattered pages. `saves` maps positions to states."""

    def pages(state):
        return random.Random(state).sample(range(10 * state, 10 * state + 10), 10)

    state = StateUse(pages(source), [(position, pages(target)) for position, target in saves.items()])
    return Span(tokens[start:end], start, [0] * 64, end - start, state=state)


# Each step is spans of two sequences: (start, end, source, saves). They save on the way, go on from a
# snapshot, are shorter than the convolution, and drop a draft.
STATE_STEPS = [
    [(0, 37, 1, {16: 2, 32: 3, 37: 1}), (0, 1, 4, {1: 4})],
    [(37, 39, 1, {39: 1}), (1, 9, 4, {2: 4})],
    [(39, 40, 1, {40: 1}), (2, 3, 4, {3: 4})],
    [(16, 40, 2, {40: 1}), (3, 20, 4, {20: 4})],
    [(32, 33, 3, {}), (20, 21, 4, {})],
]


def bind(backend, case):
    """A step and its pages in RAM, which start as NaN."""
    layout = case.layout(backend.kv_dtype)
    pages = torch.zeros((POOL_PAGES + 1, layout.page_bytes), dtype=torch.uint8)[:-1]
    step = backend.prepare(case.forward(backend), layout, pages, LIMITS)
    return step, pages.fill_(255)


def assert_same_pages(layout, written, expected, tolerance):
    """Both [pages, page_bytes]. int8 codes may differ by one, where a value lay near a half."""
    _, layout, _, start = layout.parts[-1]
    written, expected = (layout.blocks(pages[:, start : start + layout.page_bytes]) for pages in (written, expected))
    size = 32 * layout.head_dim
    if layout.is_quantised:
        assert (written[..., :size].int() - expected[..., :size].int()).abs().max() <= 1
        written, expected = (blocks[..., size:].view(torch.float32) for blocks in (written, expected))
    torch.testing.assert_close(written.float(), expected.float(), atol=tolerance, rtol=tolerance, equal_nan=True)


def random_tensor(*shape, seed, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def projection(outputs, seed, dtype=torch.bfloat16, scale=0.2, inputs=WIDTH):
    return Linear(scale * random_tensor(outputs, inputs, seed=seed, dtype=dtype), random_tensor(outputs, seed=seed))


def single_rows(count, adapters=(None,)):
    return [Span([row % TOKENS], 0, [0], True, adapters[row % len(adapters)]) for row in range(count)]


def sequence(length, seed):
    """Tokens, and scattered pages of its own."""
    generator = random.Random(seed)
    return generator.choices(range(TOKENS), k=length), generator.sample(range(seed * 50, seed * 50 + 50), 50)


def span(tokens, pages, start, end):
    return Span(tokens[start:end], start, pages, True)


CODED_WIDTH = 256
HALF, SMALL = torch.float16, torch.int8
# Between them, every branch of the kernel template. Each is bits, levels, scales and offsets.
CODE_FORMATS = {
    "Q8_0": (8, "signed", [(HALF, 32)], []),
    "Q5_K": (5, "unsigned", [(HALF, 256), (SMALL, 32)], [(HALF, 256), (SMALL, 32)]),
    "half blocks": (3, "signed", [(torch.bfloat16, 16)], [(torch.float32, 16)]),
    "table": (4, tuple(random_tensor(16, seed=0).tolist()), [(torch.float32, 64)], []),
    "e4m3": (8, "e4m3", [(torch.float32, 256)], []),
}


def coded_weight(name, outputs, seed, order=None):
    bits, levels, *kinds = CODE_FORMATS[name]
    generator = torch.Generator().manual_seed(seed)
    codes = torch.randint(1 << bits, (CODED_WIDTH, outputs), generator=generator, dtype=torch.uint8)
    codes[codes % 128 == 127] = 1  # which e4m3 reads as NaN

    def factor(dtype, span):
        values = torch.randn(CODED_WIDTH // span, outputs, generator=generator)
        return (values * (2 if dtype == SMALL else 2.0 ** -(bits + 2))).to(dtype)

    factors = [[factor(*one) for one in kind] for kind in kinds]

    def decode(rows):
        return Codes(codes[:, rows], *(tuple(values[:, rows] for values in kind) for kind in factors))

    return Quantised((outputs, CODED_WIDTH), bits, levels, decode, order)


def coded_case(name):
    """Coded embeddings, then parts that differ in form or order and so take a call each."""

    def build(backend):
        order = torch.randperm(CODED_WIDTH, generator=torch.Generator().manual_seed(0))
        parts = [
            Linear(coded_weight(name, outputs, outputs), random_tensor(outputs, seed=2)) for outputs in (32, 37, 5)
        ]
        matrix = backend.pack(*parts, Linear(coded_weight(name, 9, 3, order)))
        return lambda ops, x: ops.add_linear(ops.linear(x, matrix), x, matrix)

    return Case(CODED_WIDTH, build, coded_weight(name, TOKENS, 1))


def experts_case(renormalises):
    def build(backend):
        def stack(outputs, inputs, seed):
            parts = [projection(outputs, seed + index, inputs=inputs, scale=0.1) for index in range(5)]
            return backend.pack_experts([part if renormalises else Linear(part.weight) for part in parts])

        router = backend.pack(projection(5, 2))
        experts = Experts(
            stack(WIDTH, WIDTH, 10), stack(WIDTH, WIDTH, 20), stack(WIDTH, WIDTH, 30), Activation(), 2, renormalises
        )
        if renormalises:
            clamped = Activation(slope=1.7, limit=0.8, shift=1.0)
            experts = replace(experts, activation=clamped, scales=backend.place(random_tensor(5, seed=4)))
        return lambda ops, x: ops.add_experts(x, x, ops.linear(x, router), experts)

    return Case(WIDTH, build)


def adapters_case():
    """Slots 1 and 5 hold adapters, and slot 2 has been cleared."""

    def build(backend):
        matrix = backend.pack(projection(101, 2))
        for slot, rank in [(1, 3), (2, 8), (5, 40)]:
            factors = random_tensor(rank, WIDTH, seed=slot), random_tensor(101, rank, seed=slot)
            backend.adapt(matrix, slot, LowRank(*(0.2 * factor for factor in factors)))
        backend.adapt(matrix, 2, None)
        return lambda ops, x: ops.linear(x, matrix)

    return Case(WIDTH, build)


def rowwise_case():
    """The operations that only a few families use."""

    def build(backend):
        norm = Norm(backend.place(random_tensor(WIDTH, seed=2)), 0.25, backend.place(random_tensor(WIDTH, seed=3)))
        positions = backend.pack(Linear(3 + random_tensor(8, WIDTH, seed=4)))
        factor = backend.place(torch.tensor([0.9]))

        def body(ops, x):
            x = ops.add(ops.scale(x, 1.5), ops.embed_positions(positions))
            x = ops.activate(ops.normalise(ops.scale(x, factor), norm), Activation("gelu", gated=False))
            for columns in [(range(7, 8),), (range(40, WIDTH), range(40))]:
                x = ops.multiply(x, ops.activate(ops.take(x, columns), Activation("sigmoid", gated=False)))
            return ops.activate(x, Activation("tanh", gated=False, slope=0.5))

        return body

    return Case(WIDTH, build)


ADAPTER_ROWS = (None, 1, 1, 5, 2, None, 5)
CASES = {name: coded_case(name) for name in CODE_FORMATS} | {
    "experts": experts_case(renormalises=False),
    "renormalised experts": experts_case(renormalises=True),
    "adapters": adapters_case(),
    "rowwise": rowwise_case(),
}
