import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from hicache import ConfigError
from tests.checkpoints import save_adapter, save_checkpoint
from tests.loader.conftest import assert_like
from tests.models.registry import EXAMPLES


@pytest.fixture
def adapter(tiny_model, tmp_path):
    save_adapter(tiny_model, tmp_path / "adapter")
    return tmp_path / "adapter"


def edit_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("family", ["llama", "phi3", "gpt2", "gemma4_text"])
def test_adapters_mix_in_one_batch_and_match_peft(load, tmp_path, family):
    folder = save_checkpoint(tmp_path / "model", family, **EXAMPLES[family].settings)
    some = {
        "target_modules": r".*(v_proj|up_proj|c_fc)",
        "alpha_pattern": {r"1\.mlp\..*": 40},
        "rank_pattern": {"v_proj": 40},
    }
    first, second = save_adapter(folder, tmp_path / "0"), save_adapter(folder, tmp_path / "9", use_rslora=True, **some)
    model = load(folder)
    [plain] = model.logits()
    for slot in (0, 9):
        model.weights.put_adapter(slot, model.weights.load_adapter(str(tmp_path / str(slot))))
    mixed = model.logits(9, None, 0)
    assert_like(mixed[0], second)
    assert_like(mixed[2], first)
    assert torch.equal(mixed[1], plain) and torch.equal(mixed[2], model.logits(0)[0])
    assert (mixed[0] - plain).abs().max() > 0.5
    model.weights.clear_adapter(9)
    assert torch.equal(model.logits(9)[0], plain)


def test_the_digest_follows_content_and_scale_but_not_the_place(load, tiny_model, adapter, tmp_path):
    weights = load(tiny_model).weights

    def digest(folder):
        return weights.load_adapter(str(folder)).digest

    original = digest(adapter)
    assert digest(shutil.copytree(adapter, tmp_path / "copy")) == original
    edit_config(adapter, lora_alpha=9)
    save_adapter(tiny_model, tmp_path / "copy", seed=1)
    assert len({original, digest(adapter), digest(tmp_path / "copy")}) == 3


def test_what_is_not_plain_lora_for_this_model_is_refused_by_name(load, tiny_model, adapter):
    weights, file = load(tiny_model).weights, adapter / "adapter_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    up = "base_model.model.model.layers.0.mlp.up_proj.lora_B.weight"
    head = {f"base_model.model.lm_head.lora_{factor}.weight": torch.ones(4, 4) for factor in "AB"}
    for changed, cause in [
        (tensors | {up: tensors[up] / 0}, "not finite for model.layers.0.mlp.up_proj"),
        (tensors | {up: tensors[up][:50]}, "for another model"),
        ({up: tensors[up]}, "lacks a matching lora_A"),
        (head, "changes lm_head"),
        ({"base_model.model.model.embed_tokens.lora_embedding_A": torch.ones(4, 4)}, "lora_embedding_A"),
    ]:
        save_file(changed, file)
        with pytest.raises(ConfigError, match=cause):
            weights.load_adapter(str(adapter))
    edit_config(adapter, use_dora=True, modules_to_save=["lm_head"], bias="all")
    with pytest.raises(ConfigError, match="use_dora, modules_to_save, bias=all"):
        weights.load_adapter(str(adapter))
