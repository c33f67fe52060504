"""On real weights, which the first run downloads."""

import pytest
from transformers import AutoTokenizer

from hicache import SamplingParams
from tests.checkpoints import PROSE, SMOLLM, assert_matches_transformers

PARAMS = SamplingParams(max_tokens=24, temperature=0, logprobs=5, ignore_eos=True)


@pytest.mark.parametrize("length", [5, 100, 4096])
def test_answers_match_transformers_and_survive_a_restart(start, length):
    prompt = AutoTokenizer.from_pretrained(SMOLLM).encode(PROSE)[:length]
    with start(SMOLLM, device_cache_size="128MB", write_policy="write_back") as engine:
        [cold] = engine.generate([prompt], PARAMS)
    assert_matches_transformers(SMOLLM, prompt, cold, tolerance=0.1)
    [restored] = start(SMOLLM, device_cache_size="128MB").generate([prompt], PARAMS)
    assert restored.cached_tokens_by_tier["storage"] == (length - 1) // 16 * 16
    assert restored.logprobs == cold.logprobs


@pytest.mark.parametrize("model", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-360M-Instruct"])
def test_other_real_models_match_transformers(start, model):
    prompt = AutoTokenizer.from_pretrained(model).encode(PROSE[:300])
    [result] = start(model, storage="none").generate([PROSE[:300]], PARAMS)
    assert_matches_transformers(model, prompt, result, tolerance=0.1)
