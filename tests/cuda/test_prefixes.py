"""Attention that reads a shared prefix once."""

import random

import numpy as np
import pytest

from hicache.kernels.cuda import prefixes
from tests.cuda.test_kernels import Pair
from tests.kernels.harness import attention_case, sequence, span

pytestmark = pytest.mark.triton


def test_rows_share_the_prefixes_that_save_most():
    system, documents = [*range(20)], [[*range(100, 400)], [*range(500, 600)]]
    tables = [system + documents[row % 2] + [1000 + row] for row in range(5)] + [system, [7000]]
    sharing = prefixes.share_prefixes(list(map(np.array, tables)), page_size=16, most_rows=32)
    assert dict(zip(sharing.order, sharing.uses[:, 0].tolist(), strict=True)) == dict(
        enumerate([5120, 1920] * 2 + [5120, 0, 0])
    )


def test_each_rows_parts_cover_a_prefix_that_is_its_own():
    generator, shared_rows = random.Random(0), 0
    for _ in range(50):
        tables, most_rows = [[]], generator.choice([1, 2, 5, 32])
        for row in range(generator.randint(1, 150)):
            earlier = generator.choice(tables)
            tables.append(earlier[: generator.randint(0, 2 * len(earlier))] + [row] * generator.randint(0, 40))
        order, parts, uses = prefixes.share_prefixes([np.array(one, np.int32) for one in tables], 48, most_rows)
        for index, (tokens, first_part, count, place) in enumerate(uses.tolist()):
            own = parts[first_part : first_part + count].tolist()
            assert [0, *(part[3] for part in own)] == [*(part[2] for part in own), tokens]
            for first, rows, _, end in own:
                pages = -(-end // 48)
                assert first + place == index and place < rows <= most_rows and pages <= len(tables[order[index]])
                assert tables[order[first]][:pages] == tables[order[index]][:pages]
            shared_rows += bool(tokens)
    assert shared_rows > 500


@pytest.mark.parametrize(
    ("shape", "multiprocessors"), [({}, 1), ({"int8": True, "newer": True, "qk_norm": True}, 6)], ids=str
)
def test_it_equals_the_reference_in_a_graph_and_beside_a_prefill(device, dtype, monkeypatch, shape, multiprocessors):
    monkeypatch.setattr(prefixes, "_LEAST_TOKENS", 64)
    device.multiprocessors = multiprocessors
    pair, (tokens, pages) = Pair(device, dtype, attention_case(heads=2, kv_heads=1, **shape)), sequence(150, 0)
    pair.step.capture_graphs()
    forks = [(tokens[:144] + sequence(6, seed)[0], [*pages[:9], 60 + seed]) for seed in (1, 2)]
    pair.check([span(tokens, pages, 0, 144)])
    pair.check([span(*forks[0], 144, 145), span(*sequence(9, 3), 0, 1), span(*forks[1], 144, 145)])
    assert pair.step._state.batch.prefix_uses[:3].tolist() == [[0] * 4, [128, 0, 2, 0], [128, 0, 2, 1]]
    pair.check([span(*sequence(9, 3), 1, 9), span(*forks[1], 145, 146), span(*forks[0], 145, 146)])
