"""Adapters and updates of the weights, while serving."""

import threading

import pytest
import torch
from safetensors.torch import load_file

from hicache import ConfigError, RequestError, Result
from tests.checkpoints import PARAMS, PROMPT, save_adapter, save_checkpoint

LONG = PARAMS.model_copy(update={"max_tokens": 300})


def reply(engine, params=PARAMS, **options):
    [result] = engine.generate([PROMPT], params, **options)
    return result.logprobs, result.cached_tokens > 0


def test_an_adapter_matches_peft_and_has_a_cache_that_follows_its_content(start, tiny_model, tmp_path):
    peft_model = save_adapter(tiny_model, tmp_path / "a")
    save_adapter(tiny_model, tmp_path / "rescaled", lora_alpha=3)
    engine = start()
    base, _ = reply(engine)
    engine.load_adapter("x", tmp_path / "a")
    adapted, hit = reply(engine, adapter="x")
    with torch.no_grad():
        expected = peft_model(torch.tensor([PROMPT])).logits[0, -1].log_softmax(0)
    assert not hit and all(abs(logprob - expected[token]) < 0.02 for token, logprob in adapted[0].top_logprobs)
    assert adapted != base and reply(engine) == (base, True)
    engine.load_adapter("x", tmp_path / "rescaled")
    rescaled, hit = reply(engine, adapter="x")
    assert not hit and rescaled != adapted
    engine.load_adapter("y", tmp_path / "a")
    assert reply(engine, adapter="y") == (adapted, True)
    engine.unload_adapter("y")
    with pytest.raises(RequestError, match="no adapter named 'y'"):
        reply(engine, adapter="y")
    engine.purge(PROMPT)  # covers every adapter, loaded or not
    engine.load_adapter("y", tmp_path / "a")
    assert [reply(engine, adapter=name)[1] for name in ("x", "y", None)] == [False] * 3


def test_a_request_finishes_under_the_adapter_that_it_started_with(start, tiny_model, tmp_path):
    for seed in (0, 1):
        save_adapter(tiny_model, tmp_path / str(seed), seed)
    engine = start(no_prefix_cache=True, speculation="off")
    engine.load_adapter("x", tmp_path / "0")
    expected, beside = reply(engine, LONG, adapter="x")[0], reply(engine, LONG)[0]
    streams = [engine.stream(PROMPT, LONG, adapter=name) for name in ("x", None)]
    firsts = list(map(next, streams))
    engine.load_adapter("x", tmp_path / "1")
    assert [Result.join([first, *rest]).logprobs for first, rest in zip(firsts, streams, strict=True)] == [
        expected,
        beside,
    ]
    assert reply(engine, LONG, adapter="x")[0] != expected


def test_no_request_sees_a_mixture_and_keys_follow_the_weights(start, tiny_model, tmp_path):
    other = save_checkpoint(tmp_path / "other", seed=1)
    old, new = (reply(start(model, no_prefix_cache=True), LONG)[0] for model in (tiny_model, other))
    engine, seen, is_updated = start(speculation="off"), [], threading.Event()

    def keep_asking():
        while not is_updated.is_set():
            seen.append(reply(engine, LONG)[0])

    stream = engine.stream(PROMPT, LONG)
    first, asker = next(stream), threading.Thread(target=keep_asking)
    asker.start()
    engine.update_weights(other)
    is_updated.set()
    asker.join()
    assert Result.join([first, *stream]).logprobs == old and all(one in (old, new) for one in seen)
    assert reply(engine, LONG)[0] == new
    engine.update_weights(load_file(tiny_model / "model.safetensors"))
    assert reply(engine, LONG) == (old, True)


def test_a_bad_update_leaves_the_old_weights_serving(start, tiny_model):
    engine, tensors = start(), load_file(tiny_model / "model.safetensors")
    before, _ = reply(engine)
    with pytest.raises(ConfigError, match="not finite"):
        engine.update_weights(
            {name: -tensor for name, tensor in tensors.items()}
            | {"model.norm.weight": tensors["model.norm.weight"] / 0}
        )
    assert reply(engine) == (before, True)
