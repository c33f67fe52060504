import math
from unittest.mock import Mock

import pytest
import torch
import transformers
from packaging.specifiers import SpecifierSet
from safetensors.torch import load_file, save_file

from hicache import ConfigError, SamplingParams
from hicache.config import ModelConfig
from hicache.engine.model import ModelInfo
from hicache.kernels.reference import ReferenceBackend
from hicache.models.decoder import Decoder
from hicache.models.families import FAMILIES, MULTIMODAL
from tests.checkpoints import assert_matches_transformers, random_tokens, save_checkpoint, save_sentencepiece
from tests.models.registry import EXAMPLES, WRAPPERS

PARAMS = SamplingParams(max_tokens=16, temperature=0, logprobs=5, ignore_eos=True)


def save_example(folder, name, **settings):
    example = EXAMPLES[name]
    if transformers.__version__ not in SpecifierSet(example.transformers, prereleases=True):
        pytest.skip(f"needs Transformers {example.transformers}")
    return save_checkpoint(folder / "model", example.model_type, **example.settings | settings)


def test_every_family_has_an_example():
    assert {example.model_type for example in EXAMPLES.values()} == FAMILIES.keys()
    assert WRAPPERS.keys() == set(MULTIMODAL)


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_tiny_checkpoint_matches_transformers_cold_and_cached(start, tmp_path, name):
    folder = save_example(tmp_path, name)
    prompts = [random_tokens(length, seed=length) for length in (EXAMPLES[name].shortest_prompt, 700)]
    engine = start(folder, storage="none")
    cold = engine.generate(prompts, PARAMS)
    for prompt, result in zip(prompts, cold, strict=True):
        assert_matches_transformers(folder, prompt, result, tolerance=0.03)
    [cached] = engine.generate(prompts[1:], PARAMS)
    assert cached.cached_tokens == (688 if "qwen3_5" in name else 699) and cached.logprobs == cold[1].logprobs


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_starts_on_dummy_weights(start, tmp_path, name):
    folder = save_example(tmp_path, name)
    (folder / "model.safetensors").unlink()
    [result] = start(folder, load_format="dummy", storage="none").generate([random_tokens(5, 0)], PARAMS)
    assert len(result.token_ids) == PARAMS.max_tokens


@pytest.mark.parametrize("model_type", WRAPPERS)
def test_the_text_decoder_of_a_multimodal_checkpoint_matches_transformers(start, tmp_path, model_type):
    (name, rest), prompt = WRAPPERS[model_type], random_tokens(40, 0)
    folder = save_example(tmp_path, name, multimodal=rest | {"model_type": model_type})
    assert_matches_transformers(folder, prompt, start(folder).generate([prompt], PARAMS)[0], tolerance=0.03)


@pytest.mark.parametrize("name", ["gemma3_text", "gemma4_text with experts"])
def test_a_turn_that_is_edited_far_behind_the_window_hits_and_equals_cold(start, tmp_path, name):
    folder, history = save_example(tmp_path, name), random_tokens(600, 0)
    edited = history[:208] + random_tokens(30, 1)
    with start(folder) as engine:
        engine.generate([history], PARAMS)
    [hit], [cold] = (start(folder, no_prefix_cache=off).generate([edited], PARAMS) for off in (False, True))
    assert hit.cached_tokens == 208 and hit.logprobs == cold.logprobs


def test_long_rope_is_fixed_by_the_model_length_and_is_part_of_the_key(start, tmp_path):
    folder, prompt = save_example(tmp_path, "phi3, longrope"), random_tokens(400, 0)
    with start(folder, max_model_len=256) as engine:
        [short] = engine.generate([prompt[:160]], PARAMS)
    assert_matches_transformers(folder, prompt[:160], short, tolerance=0.03)
    engine = start(folder)
    first, second = (engine.generate([tokens], PARAMS)[0] for tokens in (prompt[:160], prompt))
    assert first.cached_tokens == 0 and second.cached_tokens >= 160
    assert_matches_transformers(folder, prompt, second, tolerance=0.03)


def test_a_folder_with_only_a_sentencepiece_model_loads(tmp_path):
    folder, text = save_example(tmp_path, "llama"), "The  cat sat on the naïve mat."
    for path in folder.glob("tokenizer*"):
        path.unlink()
    original = save_sentencepiece(folder)
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer", "add_bos_token": true}')
    tokens = ModelInfo.load(ModelConfig(model=str(folder))).tokenizer.encode(text, 100)
    assert tokens == [original.bos_id(), *original.encode(text)]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model_type": "gemma"}, "'gemma' is not supported; these are: .*llama"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 30.0}, "attn_logit_softcapping"),
        ({"hidden_act": "gelu"}, "'gelu'"),
    ],
)
def test_what_we_lack_is_refused_by_name(start, tmp_path, settings, cause):
    with pytest.raises(ConfigError, match=cause):
        start(save_checkpoint(tmp_path / "model", **settings))


@pytest.mark.parametrize(
    ("name", "parameters"),
    [("Llama-3.1-8B", 8_030_261_248), ("Qwen3-0.6B", 596_049_920), ("Qwen3.5-0.8B", 752_393_024)],
)
def test_built_in_shapes_have_the_published_sizes(name, parameters):
    spec = ModelInfo.load(ModelConfig(model=name, load_format="dummy")).spec
    tensors = Mock(has=lambda _: False, vector=lambda _m, _k, shape: torch.empty(shape))
    tensors.weight = lambda _m, shape, _t: torch.empty(shape, device="meta")
    modules = Decoder(spec, tensors, ReferenceBackend()).modules
    sizes = [math.prod(placed.module.shape) for placed in modules.linears.values()]
    assert sum(sizes) + sum(len(vector.placed) for vector in modules.vectors) == parameters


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
