import math
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from hicache import ConfigError, SamplingParams
from hicache.config import ModelConfig
from hicache.engine.model import ModelInfo
from hicache.kernels.reference import ReferenceBackend
from hicache.models.decoder import Decoder
from tests.checkpoints import assert_matches_transformers, random_tokens, save_checkpoint

PARAMS = SamplingParams(max_tokens=16, temperature=0, logprobs=5, ignore_eos=True)
SCALED = {"rope_theta": 10000.0, "factor": 8.0, "original_max_position_embeddings": 256}
CHECKPOINTS = {
    "llama": {},
    "tied, sharded, float16": {"tie_word_embeddings": True, "max_shard_size": "100KB", "dtype": torch.float16},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "linear": {"rope_parameters": {"rope_type": "linear", "rope_theta": 10000.0, "factor": 4.0}},
    "llama3": {"rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SCALED}},
    "qwen3": {"model_type": "qwen3"},
    "qwen3 with windows": {
        "model_type": "qwen3",
        "use_sliding_window": True,
        "sliding_window": 70,
        "max_window_layers": 1,
    },
    "qwen3 with yarn": {"model_type": "qwen3", "rope_parameters": {"rope_type": "yarn", **SCALED}},
}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_tiny_checkpoint_matches_transformers(start, tmp_path, name):
    folder = save_checkpoint(tmp_path / "model", **CHECKPOINTS[name])
    prompts = [random_tokens(length, seed=length) for length in (1, 700)]
    for prompt, result in zip(prompts, start(folder).generate(prompts, PARAMS), strict=True):
        assert_matches_transformers(folder, prompt, result, tolerance=0.03)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model_type": "gemma"}, "'gemma' is not supported; these are: .*llama"),
        ({"hidden_act": "gelu"}, "'gelu'"),
    ],
)
def test_what_we_lack_is_refused_by_name(start, tmp_path, settings, cause):
    with pytest.raises(ConfigError, match=cause):
        start(save_checkpoint(tmp_path / "model", **settings))


@pytest.mark.parametrize(("name", "parameters"), [("Llama-3.1-8B", 8_030_261_248), ("Qwen3-0.6B", 596_049_920)])
def test_built_in_shapes_have_the_published_sizes(name, parameters):
    spec = ModelInfo.load(ModelConfig(model=name, load_format="dummy")).spec
    tensors = Mock(has=lambda _: False, vector=lambda _m, _k, size: torch.empty(size))
    tensors.weight = lambda _m, shape, _t: torch.empty(shape, device="meta")
    modules = Decoder(spec, tensors, ReferenceBackend()).modules
    sizes = [math.prod(placed.module.shape) for placed in modules.linears.values()]
    assert sum(sizes) + sum(len(module.norm.weight) for module in modules.norms.values()) == parameters


@pytest.mark.parametrize("missing", [None, "model.embed_tokens.weight"])
def test_a_config_that_ties_a_separate_head_is_read_as_transformers_reads_it(start, tmp_path, missing):
    folder, prompt = save_checkpoint(tmp_path / "model"), random_tokens(20, 0)
    tensors = {
        name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items() if name != missing
    }
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = folder / "config.json"
    config.write_text(config.read_text().replace('embeddings": false', 'embeddings": true'))
    assert_matches_transformers(folder, prompt, start(folder).generate([prompt], PARAMS)[0], tolerance=0.03)
