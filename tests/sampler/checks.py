"""What every sampling kernel must do. `sample(logits, draws)` takes one row of logits, for all the draws."""

import functools
import math
from unittest import mock

import numpy as np
import pytest
import torch
import transformers as hf

from hicache.sampler.draw import Draw, Filters, Penalty

FILTERS = [
    Filters(1.0),
    Filters(0.7, top_k=40),
    Filters(1.3, top_p=0.8),
    Filters(0.5, top_k=9, top_p=0.6),
    Filters(1.1, min_p=0.05),
    Filters(0.9, typical_p=0.7),
    Filters(1.2, top_k=200, top_p=0.95, min_p=0.01, typical_p=0.9),
]
LAST_UNIFORM = 1 - 2**-24


def random_logits(kind, seed, size=777):
    generator = np.random.default_rng(seed)
    logits = 3 * generator.standard_normal(size, np.float32)
    if kind == "ties":
        logits = logits.round()
    if kind == "masked":
        logits[generator.random(size) < generator.choice([0.5, 0.99])] = -np.inf
    return logits


def transformers_scores(logits, filters):
    warpers = [hf.TemperatureLogitsWarper(filters.temperature), hf.TopKLogitsWarper(filters.top_k or len(logits))]
    warpers += [hf.TopPLogitsWarper(filters.top_p)] if filters.top_p < 1 else []
    warpers += [hf.MinPLogitsWarper(filters.min_p)] if filters.min_p else []
    warpers += [hf.TypicalLogitsWarper(filters.typical_p)] if filters.typical_p < 1 else []
    # Otherwise it is left to chance which of the tokens that tie at the edge of the nucleus are kept.
    with mock.patch("torch.sort", functools.partial(torch.sort, stable=True)):
        return hf.LogitsProcessorList(warpers)(None, torch.from_numpy(logits)[None])[0].double()


def check_filters(sample, logits, filters, probes):
    """Each token owns a stretch of [0, 1). Aim at those of kept tokens, and where those of dropped ones would be."""
    scores = transformers_scores(logits, filters)

    def middle(scores, token):
        chances = scores.softmax(0)
        return min(float(chances[:token].sum() + chances[token] / 2), LAST_UNIFORM)

    order = np.argsort(-logits, kind="stable").tolist()
    chances = scores.softmax(0).numpy()
    kept = [token for token in order if chances[token] > 2e-5]  # float32 cannot aim at narrower ones
    kept = kept[: probes // 2] + kept[-probes // 2 :]
    dropped = [token for token in order if not chances[token] and logits[token] > -np.inf][:probes]
    uniforms = [middle(scores, token) for token in kept] + [0, LAST_UNIFORM]
    for token in dropped:
        widened = scores.clone()
        widened[token] = float(logits[token]) / filters.temperature
        uniforms.append(middle(widened, token))
    drawn = [result.token for result in sample(logits, [Draw(filters, uniform) for uniform in uniforms])]
    assert drawn[: len(kept)] == kept
    assert all(chances[drawn] > 0)


def check_edits(sample):
    logits, seen, biases = random_logits("plain", 0), np.arange(0, 777, 3), {5: 7.5, 6: 9.0, 700: -100.0}
    deductions = np.random.default_rng(1).random(len(seen), np.float32)
    allowed = np.random.default_rng(2).random(777) < 0.7

    def expected(scores):
        scores = hf.SequenceBiasLogitsProcessor([[[token], bias] for token, bias in biases.items()])(
            torch.zeros(1, 1), scores[None]
        )
        scores = hf.RepetitionPenaltyLogitsProcessor(1.4)(torch.from_numpy(seen)[None], scores)[0]
        scores[seen] -= torch.from_numpy(deductions)
        scores[~allowed] = scores[int(logits.argmax())] = -math.inf
        return scores

    edits = {"biases": biases, "penalty": Penalty(1.4, seen, deductions), "banned": [[int(logits.argmax())]]}
    edits["allowed"] = np.packbits(allowed, bitorder="little").tobytes()
    logprobs = torch.from_numpy(logits).log_softmax(0)
    draws = [Draw(logprobs=3, **edits), Draw(Filters(5, top_k=1), 0.9, **edits), Draw(logprobs=0, given_token=9)]
    draws += [Draw(logprobs=64, ranks_edited=True, **edits), Draw(Filters(1), allowed=bytes(98))]
    greedy, narrow, given, ranked, stuck = sample(logits, draws)
    assert greedy.token == narrow.token == expected(torch.from_numpy(logits)).argmax()
    assert (given.token, stuck.is_dead_end) == (9, True)
    for result in (greedy, given):
        assert result.logprob == pytest.approx(logprobs[result.token].item(), abs=1e-5)
    for result, best in [(greedy, logprobs.topk(3)), (ranked, expected(logprobs).topk(64))]:
        assert [token for token, _ in result.top_logprobs] == best.indices.tolist()
        assert [logprob for _, logprob in result.top_logprobs] == pytest.approx(best.values.tolist(), abs=1e-5)


def check_extremes(sample):
    filters = [Filters(1e-320), Filters(1, 1), Filters(1e300, top_p=0), Filters(0, 10**30), Filters(1, min_p=1)]
    draws = [Draw(one, uniform, logprobs=4) for one in filters for uniform in (0, LAST_UNIFORM)]
    for result in sample(np.array([1, 3, 2], np.float32), draws):
        assert (result.token, [token for token, _ in result.top_logprobs]) == (1, [1, 2, 0])
    for value in (np.nan, np.inf):
        for place in (0, 70, 99):
            logits = np.zeros(100, np.float32)
            logits[place] = value
            assert sample(logits, [Draw(Filters(1))]) == [None]
