"""Ranks as threads, on the reference back end, against the whole model."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from hicache import ConfigError
from hicache.config import ModelConfig
from hicache.engine.model import ModelInfo
from hicache.engine.parallel import slicing
from hicache.engine.parallel.slicing import Share, SlicedWeights, rank_spec
from hicache.engine.parallel.summing import Group, SummingOps
from hicache.kernels import forms
from hicache.kernels.interface import Span, StepLimits
from hicache.kernels.reference import ReferenceBackend
from hicache.loader.checkpoint import Checkpoint
from hicache.loader.encodings import encoding_of
from hicache.loader.source import Source
from tests.checkpoints import random_tokens, save_checkpoint
from tests.loader.test_encodings import CONFIGS, PACKED
from tests.models.registry import EXAMPLES

PLATFORM = SimpleNamespace(backend=ReferenceBackend(torch.float32))
SLICED = {
    "qwen2",
    "gpt2",
    "ministral3",
    "qwen3_moe",
    "mistral",
    "mixtral",
    "gemma3_text",
    "gpt_oss",
    "qwen3",
    "llama",
    "phi3",
}
FAMILIES = {example.model_type: example for example in reversed(EXAMPLES.values())} | {
    "llama": EXAMPLES["llama with biases"]
}


def run_ranks(model, ranks, rendezvous):
    def run(number):
        share = Share(number, ranks)
        weights, group = SlicedWeights(model, PLATFORM, share), Group(str(rendezvous), share, False, 60)
        layout = rank_spec(model.spec, ranks).page_layout(16, torch.float32)
        step = PLATFORM.backend.prepare(
            lambda ops: weights.decoder(SummingOps(ops, group, weights.partial_matrices)),
            *(layout, torch.zeros(2, layout.page_bytes, dtype=torch.uint8), StepLimits(32, 1, 32)),
        )
        return weights.digest, step([Span(random_tokens(20, 0), 0, [0, 1], 20)]).logits

    with ThreadPoolExecutor(ranks) as threads:
        return list(threads.map(run, range(ranks)))


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_is_sliced_rightly_or_refused_by_name(tmp_path, family):
    settings = FAMILIES[family].settings | ({"num_attention_heads": 4} if family == "gpt2" else {})
    model = ModelInfo.load(ModelConfig(model=str(save_checkpoint(tmp_path, family, **settings))))
    try:
        rank_spec(model.spec, 2)
    except ConfigError as refusal:
        assert "cannot slice a model with " in str(refusal) and family not in SLICED
        return
    [(digest, whole)] = run_ranks(model, 1, tmp_path / "one")
    for own_digest, logits in run_ranks(model, 2, tmp_path / "two"):
        assert own_digest == digest
        torch.testing.assert_close(logits, whole, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", CONFIGS)
def test_quantised_weights_are_sliced_without_rounding(name, monkeypatch):
    monkeypatch.setattr(forms, "_CHUNK_WEIGHTS", 1)
    weight = Checkpoint(Source.of(PACKED), encoding_of(CONFIGS[name])).weight(name, (32, 128))
    dense, fused = weight.dense(), slicing._outputs(weight, Share(1, 2).of([8, 4, 4]))
    assert torch.equal(fused.dense(), dense[[*range(8, 16), *range(20, 24), *range(28, 32)]])
    assert torch.equal(fused.values(fused.decode(slice(6, 13))), fused.dense()[6:13])
    if weight.order is not None:
        with pytest.raises(ConfigError, match="w, which is quantised with act-order"):
            slicing._inputs(weight, slice(64, 128), "w")
    else:
        assert torch.equal(slicing._inputs(weight, slice(96, 128), "w").dense(), dense[:, 96:])
        assert torch.equal(slicing._inputs(weight, slice(48, 64), "w"), dense[:, 48:64].half())
