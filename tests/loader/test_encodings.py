"""Each encoding against what its own library wrote, and against that library's reading of it.

The libraries that are heavy or no longer import wrote `packed_by_libraries.safetensors` from one random 32 x 128
weight each, beside their own decoding as `expected`: AutoAWQ 0.2.9 (WQLinear_GEMM.from_linear), AutoGPTQ 0.7.1
(QuantLinear.pack) and ModelOpt 0.49 (NVFP4QTensor and FP8QTensor).
"""

import json
from pathlib import Path
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from hicache import ConfigError
from hicache.kernels import forms
from hicache.loader.checkpoint import Checkpoint
from hicache.loader.encodings import encoding_of
from hicache.loader.encodings.ggml import COMPACT_TYPES
from hicache.loader.source import Source
from tests.checkpoints import save_checkpoint, to_mxfp4
from tests.kernels.harness import random_tensor
from tests.loader.conftest import assert_like
from tests.models.registry import EXAMPLES

PACKED = load_file(Path(__file__).with_name("packed_by_libraries.safetensors"))
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
CONFIGS = {
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"},
    **dict.fromkeys(["gptq-2", "gptq-3", "gptq-4", "gptq-4-act-order", "gptq-8"], GPTQ),
    "modelopt-fp8": {"quant_method": "modelopt", "quant_algo": "FP8"},
    "modelopt-nvfp4": {"quant_method": "modelopt", "quantization": {"quant_algo": "NVFP4"}},
}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(forms, "_CHUNK_WEIGHTS", 1)


def assert_decodes(config, tensors, module, expected, tolerance):
    weight = Checkpoint(Source.of(tensors), encoding_of(config)).weight(module, tuple(expected.shape))
    assert isinstance(weight, forms.Quantised), "it did not stay compact"
    torch.testing.assert_close(weight.dense(), expected.float(), atol=1e-7, rtol=tolerance)


@pytest.mark.parametrize("name", CONFIGS)
def test_awq_gptq_and_modelopt(name):
    assert_decodes(CONFIGS[name], PACKED, name, PACKED[f"{name}.expected"], tolerance=2e-3)


@pytest.mark.parametrize("kind", COMPACT_TYPES)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_gguf_blocks(kind):
    kind = gguf.GGMLQuantizationType[kind]
    block_inputs, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(256, size=(4000, block_bytes), dtype=np.uint8)
    sane = np.abs(gguf.dequantize(blocks, kind)).max(1) < 1e6
    data = blocks[sane][: 70 * 512 // block_inputs].reshape(70, -1)
    expected = torch.from_numpy(gguf.dequantize(data, kind))
    assert_decodes({"quant_method": "gguf"}, {f"w.{kind.name}": torch.from_numpy(data)}, "w", expected, tolerance=0)


def test_fp8_in_blocks():
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = {"quant_method": "fp8", "weight_block_size": [64, 128], "scale_fmt": "float"}
    quantiser = SimpleNamespace(quantization_config=SimpleNamespace(**config))
    tensors = Fp8Quantize(quantiser).convert({"w.weight": random_tensor(128, 256, seed=0)})
    expected = Fp8Dequantize(quantiser)._dequantize_one(*tensors.values(), torch.float32)
    assert_decodes(config, tensors, "w", expected, tolerance=1e-6)
    tensors["w.weight"] = tensors["w.weight"][:100, :160]  # the last blocks overhang
    assert_decodes(config, tensors, "w", expected[:100, :160], tolerance=1e-6)


@pytest.mark.parametrize(("kind", "nested"), [("nf4", True), ("nf4", False), ("fp4", True)])
def test_bitsandbytes(kind, nested):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    pairs, state = quantize_4bit(random_tensor(200, 96, seed=0), compress_statistics=nested, quant_type=kind)
    tensors = {"w.weight": pairs} | {f"w.weight.{key}": value for key, value in state.as_dict(packed=True).items()}
    assert_decodes({"quant_method": "bitsandbytes"}, tensors, "w", dequantize_4bit(pairs, state), tolerance=1e-5)


def save_compressed(folder, scheme, seed=0):
    """Returns the model with the weights as compressed-tensors decodes them."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    save_checkpoint(
        folder, seed=seed, hidden_size=256, intermediate_size=256, num_hidden_layers=1, initializer_range=0.06
    )
    model, scheme = (
        AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32),
        preset_name_to_scheme(scheme, ["Linear"]),
    )
    apply_quantization_config(model, QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"]))
    arguments, layers = scheme.weights, [module for module in model.modules() if hasattr(module, "weight_scale")]
    for layer in layers:
        weight, shape, overall = layer.weight.data, layer.weight_scale.shape, None
        height = 128 if arguments.block_structure else len(weight) // shape[0]
        padded = torch.nn.functional.pad(weight, (0, 0, 0, -len(weight) % height))
        blocks = padded.view(shape[0], height, shape[-1], -1)
        if hasattr(layer, "weight_global_scale"):
            overall = layer.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
        scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments, overall)
        layer.weight_scale.data, layer.weight_zero_point.data = scale.view(shape), zero.view(shape)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    save_file({name: tensor.contiguous() for name, tensor in model.state_dict().items()}, folder / "model.safetensors")
    compressor.update_config(folder)
    compressor.decompress_model(model)
    plain = AutoModelForCausalLM.from_config(model.config)
    plain.load_state_dict(model.state_dict(), strict=False)
    return plain.float()


@pytest.mark.parametrize(
    "scheme",
    ["W4A16", "W4A16_ASYM", "W3A16", "W8A16", "W8A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4A16", "MXFP4A16"],
)
def test_a_compressed_tensors_model(load, tmp_path, scheme):
    expected = save_compressed(tmp_path, scheme)
    assert_like(load(tmp_path, reference=True).logits()[0], expected, tolerance=0.05)


def test_stacked_experts_in_mxfp4(load, tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    expected = AutoModelForCausalLM.from_pretrained(
        save_checkpoint(tmp_path, "gpt_oss", **EXAMPLES["gpt_oss"].settings)
    )
    expected.load_state_dict(
        {name: convert_moe_packed_tensors(*pair) for name, pair in to_mxfp4(tmp_path).items()}, strict=False
    )
    model = load(tmp_path, reference=True)
    assert_like(model.logits()[0], expected.float())
    assert model.weights.decoder.modules.linears["model.layers.0.mlp.experts.2.up_proj"].form.bits == 4


def test_quantised_weights_can_be_updated_and_read_back(load, tmp_path):
    for seed in (0, 1):
        save_compressed(tmp_path / str(seed), "W4A16_ASYM", seed)
    model, new = load(tmp_path / "0", reference=True), load(tmp_path / "1", reference=True)
    tensors, scale = dict(new.weights.tensors()), "model.layers.0.mlp.up_proj.weight_scale"
    for part in ({scale: tensors.pop(scale)}, tensors):
        model.weights.apply(model.weights.check_update(part))
    assert model.weights.digest == new.weights.digest and torch.equal(model.logits(), new.logits())


def test_settings_that_change_the_meaning_of_tensors_change_the_digest(load, tmp_path):
    config, digests = save_checkpoint(tmp_path) / "config.json", set()
    for layout in ("gptq", "gptq_v2"):
        quantisation = {"quantization_config": GPTQ | {"checkpoint_format": layout}}
        config.write_text(json.dumps(json.loads(config.read_text()) | quantisation))
        digests.add(load(tmp_path, reference=True).weights.digest)
    assert len(digests) == 2


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "hqq"}, "'hqq' is not supported; these are: awq"),
        (CONFIGS["awq"] | {"version": "gemv"}, "'gemv'"),
        (GPTQ | {"checkpoint_format": "bitblas"}, "'bitblas'"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "load_in_8bit"),
        ({"quant_method": "compressed-tensors", "format": "marlin-24"}, "'marlin-24'"),
        ({"quant_method": "compressed-tensors"}, "not valid"),
    ],
)
def test_what_we_lack_is_refused_by_name(config, cause):
    with pytest.raises(ConfigError, match=cause):
        encoding_of(config)
