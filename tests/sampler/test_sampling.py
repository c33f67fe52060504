import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hicache.kernels.cpu.program import Program
from hicache.sampler.cpu import CpuSampler
from hicache.sampler.draw import Draw, Filters, keyed_uniform
from hicache.workers import Workers
from tests.checkpoints import SMOLLM
from tests.sampler import checks


@pytest.fixture(scope="module")
def sample():
    def sample(logits, draws):
        rows = torch.from_numpy(logits).expand(len(draws), -1)
        return CpuSampler(Program(helpers, 2), 2, rows, len(draws))(draws)

    with Workers(1, "sampler") as helpers:
        yield sample


@pytest.mark.parametrize("kind", ["plain", "ties", "masked"])
@pytest.mark.parametrize("filters", checks.FILTERS, ids=str)
def test_filters_keep_what_transformers_keeps(sample, filters, kind):
    for seed, size in enumerate([777, 777, 777, 5000, 20_001]):
        checks.check_filters(sample, checks.random_logits(kind, seed, size), filters, probes=24)


def test_filters_keep_what_transformers_keeps_of_real_logits(sample):
    prompt = AutoTokenizer.from_pretrained(SMOLLM)("The old lighthouse keeper said that", return_tensors="pt")
    with torch.no_grad():  # bfloat16 logits are full of ties
        rows = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.bfloat16)(**prompt).logits[0].float().numpy()
    for logits in rows[-2:]:
        for filters in checks.FILTERS:
            checks.check_filters(sample, logits, filters, probes=8)


def test_biases_penalties_and_masks_come_before_the_filters(sample):
    checks.check_edits(sample)


def test_extreme_settings_and_logits(sample):
    checks.check_extremes(sample)


@pytest.mark.parametrize("filters", [Filters(1.0), Filters(2.0, top_k=12, top_p=0.9)], ids=str)
def test_draws_follow_the_chances(sample, filters):
    logits = checks.random_logits("plain", seed=3, size=200) / 3
    expected = 8000 * checks.transformers_scores(logits, filters).softmax(0).numpy()
    draws = [Draw(filters, keyed_uniform(0, place)) for place in range(8000)]
    counts = np.bincount([result.token for result in sample(logits, draws)], minlength=200)
    kept = expected > 0
    chi_square, freedom = ((counts - expected)[kept] ** 2 / expected[kept]).sum(), kept.sum() - 1
    assert counts[kept].sum() == 8000
    assert chi_square < freedom + 3.5 * (2 * freedom) ** 0.5  # p is about 0.002


def test_a_row_does_not_depend_on_its_batch(sample):
    logits = checks.random_logits("plain", seed=4, size=5000)
    draws = [Draw(filters, keyed_uniform(1, row), row % 3) for row, filters in enumerate(checks.FILTERS * 3)]
    assert sample(logits, draws) == [sample(logits, [draw])[0] for draw in draws]
