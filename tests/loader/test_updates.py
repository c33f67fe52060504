import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from multiprocessing.shared_memory import SharedMemory

import pytest
import torch
from safetensors.torch import load_file, save
from torch import distributed

from hicache import ConfigError
from hicache.config import ModelConfig
from hicache.loader import updates
from tests.checkpoints import save_checkpoint
from tests.loader.conftest import assert_same
from tests.models.registry import EXAMPLES

KEYS, NORM = "model.layers.1.self_attn.k_proj.weight", "model.norm.weight"


def tensors_of(folder):
    return {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}


@pytest.mark.parametrize("family", ["llama", "mixtral", "gemma4_text", "gpt2"])
def test_an_update_equals_a_fresh_load_and_can_be_read_back(load, tmp_path, family):
    old, new = (
        save_checkpoint(tmp_path / str(seed), family, **EXAMPLES[family].settings | {"seed": seed}) for seed in (0, 1)
    )
    model, expected = load(old), tensors_of(new)
    before = model.logits(), model.weights.digest
    update = model.weights.check_update(model.info.open_replacement(ModelConfig(model=str(new))), complete=True)
    assert torch.equal(model.logits(), before[0]) and model.weights.digest == before[1]
    assert model.weights.apply(update) != before[1]
    assert_same(model, load(new))
    shutil.rmtree(new)
    torch.testing.assert_close(dict(model.weights.tensors()), expected, atol=0, rtol=0)
    assert_same(model, load(old, tensors=model.weights.tensors()))
    assert model.weights.apply(model.weights.check_update(tensors_of(old))) == before[1]


def test_a_partial_update_takes_the_values_that_were_checked(load, tiny_model):
    model, tensors = load(tiny_model), tensors_of(tiny_model)
    changes = {name: -tensors[name] for name in (KEYS, NORM)}
    fresh, update = load(tiny_model, tensors=tensors | changes), model.weights.check_update(changes)
    stale_view = model.weights.tensors()
    changes[KEYS].fill_(float("nan"))
    model.weights.apply(update)
    assert_same(model, fresh)
    with pytest.raises(ConfigError, match="changed after this update was checked"):
        model.weights.apply(update)
    with pytest.raises(ConfigError, match="no longer the tensor"):
        stale_view[KEYS]


def test_dummy_weights_can_be_replaced_with_real_ones(load, tiny_model):
    model = load(tiny_model, load_format="dummy")
    model.weights.apply(model.weights.check_update(tensors_of(tiny_model)))
    assert_same(model, load(tiny_model))


def test_a_trainer_may_send_a_tied_head_under_either_name_or_both(load, tmp_path):
    folder = save_checkpoint(tmp_path / "model", tie_word_embeddings=True)
    model, tensors = load(folder), tensors_of(folder)
    embedding = -tensors["model.embed_tokens.weight"]
    both = {"model.embed_tokens.weight": embedding, "lm_head.weight": embedding}
    for changes in (both, {"lm_head.weight": embedding}):
        model.weights.apply(model.weights.check_update(changes))
        assert_same(model, load(folder, tensors=tensors | both))
    with pytest.raises(ConfigError, match="differs from the embeddings"):
        model.weights.check_update(both | {"lm_head.weight": -embedding})


def test_a_bad_update_is_refused_with_its_cause(load, tiny_model, tmp_path):
    model, tensors = load(tiny_model), tensors_of(tiny_model)
    one_nan = tensors[KEYS].clone()
    one_nan[5, 7] = float("nan")
    for changes, cause in [
        ({KEYS: one_nan}, "k_proj.weight has values that are not finite"),
        ({NORM: tensors[NORM] / 0}, "norm.weight has values that are not finite"),
        ({KEYS: tensors[KEYS].T}, r"\[96, 64\], but the served one is .*\[64, 96\]"),
        ({KEYS: tensors[KEYS].float()}, "float32 .* served one is torch.bfloat16"),
        ({"model.nothing.weight": one_nan}, "has no tensor model.nothing.weight"),
        ({}, "holds no tensors"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            model.weights.check_update(changes)
    with pytest.raises(ConfigError, match="lacks the tensor lm_head.weight"):
        model.weights.check_update({KEYS: tensors[KEYS]}, complete=True)
    other = save_checkpoint(tmp_path / "other", rope_parameters={"rope_type": "default", "rope_theta": 5.0})
    with pytest.raises(ConfigError, match="differs from the served model in rope"):
        model.info.open_replacement(ModelConfig(model=str(other)))
    assert_same(model, load(tiny_model))


SENT = {KEYS: torch.arange(6.0).view(2, 3).bfloat16(), NORM: torch.ones(5)}


def test_tensors_arrive_in_a_body_or_in_shared_memory():
    body = save(SENT)
    torch.testing.assert_close(updates.from_body(body), SENT)
    with pytest.raises(ConfigError, match="not whole safetensors"):
        updates.from_body(body[:-1])
    segment = SharedMemory(create=True, size=len(body))
    try:
        segment.buf[:] = body
        torch.testing.assert_close(dict(updates.from_shared_memory(segment.name)), SENT)
    finally:
        segment.unlink()
    for name, cause in [(segment.name, "is missing"), ("a/b", "not the name"), ("..", "not the name")]:
        with pytest.raises(ConfigError, match=cause):
            updates.from_shared_memory(name)


def send_as_for_sglang(port):
    """A group that is made by torch's own helper, as RL frameworks make theirs."""
    timeout, name = timedelta(seconds=30), "weight_update_group"
    store, *_ = next(distributed.rendezvous(f"tcp://127.0.0.1:{port}", 0, 2, timeout=timeout))
    group, _ = distributed.distributed_c10d._new_process_group_helper(
        2, 0, [], distributed.Backend("gloo"), distributed.PrefixStore(name, store), group_name=name, timeout=timeout
    )
    for tensor in SENT.values():
        group.broadcast(tensor, 0).wait()


def send_with_our_group(port):
    updates.UpdateGroup("127.0.0.1", port, 0, 2, timeout_s=30).send(SENT)


@pytest.mark.parametrize("send", [send_as_for_sglang, send_with_our_group])
def test_tensors_arrive_from_a_distributed_group(monkeypatch, send):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with ThreadPoolExecutor() as trainer:
        sending = trainer.submit(send, port)
        group = updates.UpdateGroup("127.0.0.1", port, 1, 2, timeout_s=30)
        for dtype, shape, cause in [("load", [1], "dtype load"), ("int8", [-1], "shape"), ("int8", [1 << 50], "RAM")]:
            with pytest.raises(ConfigError, match=cause):
                group.receive([KEYS], [dtype], [shape])
        torch.testing.assert_close(group.receive(list(SENT), ["torch.bfloat16", "float32"], [[2, 3], [5]]), SENT)
        sending.result()
    group.close()
