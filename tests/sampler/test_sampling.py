import numpy as np
import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from hicache.sampler import batched
from hicache.sampler.cpu import sample, weights
from hicache.sampler.draw import Draw, keyed_uniform


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1.0, 0, 1.0), (0.7, 40, 1.0), (1.3, 0, 0.8), (0.5, 9, 0.6)]
)
def test_chances_match_transformers(temperature, top_k, top_p):
    for seed in range(20):
        logits = 3 * np.random.default_rng(seed).standard_normal(500, np.float32)
        scores = torch.from_numpy(logits)[None]
        for warper in (TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k or 500), TopPLogitsWarper(top_p)):
            scores = warper(None, scores)
        chances = weights(logits, Draw(temperature, top_k, top_p, 0, None))
        np.testing.assert_allclose(chances / chances.sum(), scores[0].softmax(0), rtol=1e-4)


def test_draws_follow_the_chances():
    chances = np.array([0.5, 0.25, 0.15, 0.1], np.float32)
    tokens = [sample(np.log(chances), Draw(1, 0, 1, keyed_uniform(0, place), None)).token for place in range(4000)]
    chi_square = ((np.bincount(tokens) - 4000 * chances) ** 2 / (4000 * chances)).sum()
    assert chi_square < 16.3  # p = 0.001 at three degrees of freedom


@pytest.mark.parametrize("settings", [(1e-320, 0, 1), (1, 1, 1), (1e9, 0, 0), (0, 10**30, 1)])
@pytest.mark.parametrize("uniform", [0, 1 - 2**-53])
def test_extreme_settings_pick_the_best_token(settings, uniform):
    assert sample(np.array([1, 3, 2], np.float32), Draw(*settings, uniform, 20)).token == 1


def test_the_batched_sampler_picks_the_same_tokens():
    generator = np.random.default_rng(0)
    logits = 3 * generator.standard_normal((300, 500), np.float32)
    logits[::3] = logits[::3].round()  # ties
    logits[7, 9] = np.nan
    options = [0, 1e-320, 0.7, 1.5, 1e300], [0, 1, 30, 10**30], [0, 0.8, 1], np.linspace(0, 0.999), [None, 0, 4]
    draws = [Draw(*(values[generator.integers(len(values))] for values in options)) for _ in logits]
    drawn = batched.sample(torch.from_numpy(logits), draws, torch.from_numpy).samples(draws)
    assert drawn.pop(7) is None
    for got, want in zip(drawn, filter(None, map(sample, logits, draws)), strict=True):
        assert (got.token, got.logprob) == (want.token, pytest.approx(want.logprob, abs=1e-5))
        assert [top[1] for top in got.top_logprobs] == pytest.approx([top[1] for top in want.top_logprobs], abs=1e-5)
