"""Sampling settings, constraints, choices, beams and readouts, through the engine."""

import json
import re

import jsonschema
import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM

from hicache import Engine, RequestError, SamplingParams
from tests.checkpoints import PROMPT, SMOLLM, random_tokens, reference_logprobs, save_checkpoint

GREEDY = {"temperature": 0, "max_tokens": 24}


@pytest.fixture(scope="module")
def smollm():
    with Engine(SMOLLM, device="cpu", storage="none", device_cache_size="64MB") as engine:
        yield engine


@pytest.fixture(scope="module")
def reference(tiny_model):
    model = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32)

    def generate(prompt, **options):
        output = model.generate(torch.tensor([prompt]), do_sample=False, pad_token_id=0, **options)
        return [row[len(prompt) :] for row in output.tolist()]

    return generate


def test_the_repetition_penalty_and_min_tokens_match_transformers(start, reference):
    engine, prompt = start(), PROMPT[:50]
    [plain] = engine.generate([prompt], SamplingParams(**GREEDY))
    [result] = engine.generate([prompt], SamplingParams(**GREEDY, repetition_penalty=1.8))
    assert plain.token_ids != result.token_ids == reference(prompt, max_new_tokens=24, repetition_penalty=1.8)[0]
    [result] = engine.generate([prompt], SamplingParams(**GREEDY, min_tokens=5, logit_bias={2: 100}))
    assert (result.token_ids, result.stop_reason) == ([*plain.token_ids[:5], 2], 2)


def test_presence_counts_a_token_once_and_frequency_each_time(start):
    def count(**penalty):
        params = SamplingParams(temperature=0, max_tokens=100, logit_bias={50: 20}, ignore_eos=True, **penalty)
        return engine.generate([[50] * 9], params)[0].token_ids.count(50)

    engine = start()
    assert count(presence_penalty=2) == 100 and 5 < count(frequency_penalty=2) < 15


def test_defaults_come_from_the_generation_config(start, tmp_path):
    model = save_checkpoint(tmp_path / "model")
    (model / "generation_config.json").write_text('{"do_sample": true, "min_p": 1.0, "repetition_penalty": 1.8}')
    engine = start(model)
    [default], [given] = (
        engine.generate([PROMPT[:40]], SamplingParams(max_tokens=24, **options))
        for options in ({}, {"temperature": 0, "repetition_penalty": 1.8})
    )
    assert default.token_ids == given.token_ids


def test_choices_differ_share_the_prompt_and_do_not_depend_on_the_cache(start):
    engine, params = start(), SamplingParams(n=5, max_tokens=8, seed=1, ignore_eos=True, logprobs=2)
    results = engine.generate([PROMPT], params)
    assert [result.index for result in results] == [*range(5)] and len({result.text for result in results}) == 5
    stats = engine.cache_stats()
    assert stats["computed_tokens"] - stats["drafted_tokens"] < 300 + 5 * 20 and stats["requests"] == 1
    assert [r.logprobs for r in results] == [r.logprobs for r in start(no_prefix_cache=True).generate([PROMPT], params)]


@pytest.mark.parametrize("no_prefix_cache", [False, True])
@pytest.mark.parametrize(("length_penalty", "repetition_penalty"), [(1, 1), (0, 1), (2, 1.3)])
def test_beam_search_matches_transformers(start, reference, length_penalty, repetition_penalty, no_prefix_cache):
    engine, ends, lengths = start(no_prefix_cache=no_prefix_cache), [2, *range(10, 250, 12)], set()
    shared = {"length_penalty": length_penalty, "repetition_penalty": repetition_penalty}
    for seed in range(3):
        prompt, before = random_tokens(60, seed), engine.cache_stats()["computed_tokens"]
        results = engine.generate(
            [prompt], SamplingParams(beam_width=4, n=3, max_tokens=10, stop_token_ids=ends, **shared)
        )
        expected = reference(
            prompt, num_beams=4, num_return_sequences=3, max_new_tokens=10, eos_token_id=ends, **shared
        )
        assert [result.token_ids for result in results] == [
            row[: len(r.token_ids)] for row, r in zip(expected, results, strict=True)
        ]
        assert engine.cache_stats()["computed_tokens"] - before <= 60 + 4 * 9
        lengths |= {(result.finish_reason, len(result.token_ids)) for result in results}
    assert len(lengths) > 1
    device = engine.cache_stats()["tiers"]["device"]
    assert device["pages_in_use"] == 0 and (device["cached_pages"] == 0) == no_prefix_cache


def test_beams_obey_a_grammar(start):
    engine = start()
    results = engine.generate(["a"], SamplingParams(beam_width=4, n=2, choice=["red", "green"]))
    assert {result.text for result in results} == {"red", "green"}
    with pytest.raises(RequestError, match="only 2 of the 3"):
        engine.generate(["a"], SamplingParams(beam_width=4, n=3, choice=["red", "green"]))


def test_prompt_logprobs_match_transformers_however_the_prompt_is_cut_or_cached(start, tiny_model):
    params = SamplingParams(max_tokens=0, prompt_logprobs=2)
    engine = start()
    [cold], [again] = (engine.generate([PROMPT], params) for _ in range(2))
    expected = reference_logprobs(tiny_model, PROMPT[:1], PROMPT[1:])
    assert [sample.token for sample in cold.prompt_logprobs] == PROMPT[1:] and (cold.text, cold.token_ids) == ("", [])
    for sample, row in zip(cold.prompt_logprobs, expected, strict=True):
        assert abs(sample.logprob - row[sample.token]) < 0.02 and abs(sample.top_logprobs[0][1] - row.max()) < 0.02
    [tail] = engine.generate([PROMPT], params.model_copy(update={"prompt_logprobs_start": 200}))
    assert (tail.prompt_logprobs, tail.cached_tokens) == (cold.prompt_logprobs[199:], 199)
    cut = start(max_num_batched_tokens=23).generate([PROMPT, PROMPT[:99], PROMPT[:1]], params)
    assert again.prompt_logprobs == cut[0].prompt_logprobs == cold.prompt_logprobs
    assert (cut[1].prompt_logprobs, cut[2].prompt_logprobs) == (cold.prompt_logprobs[:98], [])


@pytest.mark.parametrize("pooling", ["last", "mean"])
def test_embeddings_match_transformers_and_a_hit_changes_none(smollm, pooling):
    texts = ["The quick brown fox jumps over the lazy dog. " * 4, "Hello"]
    cold, cached = (smollm.embed(texts, pooling=pooling, cache_salt=pooling) for _ in range(2))
    assert [result.embedding for result in cold] == [result.embedding for result in cached]
    assert cached[0].cached_tokens == (cached[0].prompt_tokens - 1 if pooling == "last" else 0)
    model = AutoModel.from_pretrained(SMOLLM, dtype=torch.float32)
    for text, result in zip(texts, cold, strict=True):
        states = model(torch.tensor([smollm._core.tokenizer.encode(text, 99)])).last_hidden_state[0].detach().numpy()
        expected = states[-1] if pooling == "last" else states.mean(0)
        assert np.dot(result.embedding, expected) / np.linalg.norm(expected) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"\d{3}/[a-c]é"}, r"\d{3}/[a-c]é"),
        ({"choice": ['a "b"', "a\\"]}, r'a "b"|a\\'),
        ({"grammar": 'root ::= "x" [0-9] ("+" [0-9])?'}, r"x\d(\+\d)?"),
        ({"grammar": 'start: "y" DIGIT\nDIGIT: /[0-9]/'}, r"y\d"),
    ],
    ids=str,
)
def test_a_grammar_applies_before_top_k(start, constraint, pattern):
    for result in start().generate(["a", "b"], SamplingParams(n=3, top_k=2, min_tokens=20, **constraint)):
        assert re.fullmatch(pattern, result.text) and result.finish_reason == "stop"


def test_json_ends_even_if_the_model_only_wants_white_space(start):
    schema = {
        "type": "object",
        "properties": {"a": {"type": "boolean"}},
        "required": ["a"],
        "additionalProperties": False,
    }
    engine = start()
    spaces = dict.fromkeys(engine._core.tokenizer.encode(" \n\t", 9), 100)
    [result] = engine.generate(["a"], SamplingParams(json_schema=schema, logit_bias=spaces, max_tokens=500))
    assert result.finish_reason == "stop"
    jsonschema.validate(json.loads(result.text), schema)


def test_banned_words_never_appear_in_any_case_or_spelling(smollm, start, tmp_path):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    assert "Paris" in smollm.chat(question, SamplingParams(**GREEDY)).text
    for result in smollm.generate([question], SamplingParams(max_tokens=16, n=4, seed=0, banned_words=["paris"])):
        assert not re.search(r"\bparis\b", result.text, re.IGNORECASE)
    (tmp_path / "words").write_bytes(b"\xef\xbb\xbfab\r\n\r\n ba \r\n")
    results = start(banned_words=tmp_path / "words").generate(["a"], SamplingParams(n=40, seed=0, regex="[abAB]{2}"))
    assert {result.text.lower() for result in results} == {"aa", "bb"}


def test_required_words_appear(smollm):
    params = SamplingParams(**GREEDY, required_words=["zeppelin", "Łódź"])
    assert {"zeppelin", "Łódź"} <= {*re.findall(r"\w+", smollm.generate(["The sea is"], params)[0].text)}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"regex": "("}, "cannot be used"),
        ({"json_schema": {"type": "object", "not": {}}}, "cannot be used"),
        ({"regex": "a", "choice": ["a"]}, "only one of"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos"),
        ({"choice": ["cat"], "banned_words": ["cat"]}, "allow no token"),
        ({"required_words": ["a cat"], "banned_words": ["cat"]}, "both required and banned"),
        ({"required_words": ["elephant"], "max_tokens": 3}, "room for 3"),
        ({"logit_bias": {999: 1}}, "outside the vocabulary"),
        ({"beam_width": 2, "top_p": 0.5}, "does not apply"),
        ({"beam_width": 2, "required_words": ["a"]}, "does not apply"),
        ({"length_penalty": 2}, "only to beam search"),
    ],
    ids=str,
)
def test_settings_that_cannot_be_met_are_refused(start, options, cause):
    with pytest.raises(RequestError, match=cause):
        start().generate(["a"], SamplingParams(**options))


def test_long_and_wide_schemas_work(start):
    chain = {f"d{n}": {"type": "object", "properties": {"a": {"$ref": f"#/$defs/d{n + 1}"}}} for n in range(3000)}
    long = {"$defs": chain | {"d3000": {"type": "null"}}, "$ref": "#/$defs/d0"}
    wide = {
        "type": "object",
        "properties": {f"p{n}": {"type": "null"} for n in range(600)},
        "additionalProperties": False,
    }
    engine = start()
    for schema in (long, wide):
        assert engine.generate(["a"], SamplingParams(json_schema=schema, max_tokens=20, seed=0))[0].text.startswith("{")
