"""Rewrites `converted/`: tiny random models as llama.cpp's converter writes them, and Transformers' logits for each.

Usage: python -m tests.loader.convert_examples LLAMA_CPP_SOURCE
"""

import importlib
import json
import sys
import tempfile
from pathlib import Path
from unittest import mock

CONVERTED = Path(__file__).with_name("converted")
LOGIT_ROWS = 4
TEXT = "The  naïve statement\n\n is 12345."

_SMALL = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 16, "sliding_window": 20}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 128.0, "original_max_position_embeddings": 16}
_GEMMA = {"vocab_size": 300, "vocab_size_per_layer_input": 300}
# For each file: an example, changes to it, and the multimodal type that holds it.
FILES = {
    "gemma3": ("gemma3_text", {"query_pre_attn_scalar": 16, "layer_types": None, "num_hidden_layers": 6}, "gemma3"),
    "gemma4": ("gemma4_text", _GEMMA | {"hidden_size_per_layer_input": 8, "global_head_dim": 32}, "gemma4"),
    "gemma4-experts": (
        "gemma4_text with experts",
        _GEMMA | {"moe_intermediate_size": 16, "global_head_dim": 32},
        "gemma4",
    ),
    "gpt-oss": ("gpt_oss", {"swiglu_limit": 7.0, "rope_parameters": _YARN | {"truncate": False}}, None),
    "qwen35": ("qwen3_5_text", {"linear_value_head_dim": 16}, "qwen3_5"),
    "qwen35-q8_0": ("qwen3_5_text", {"linear_value_head_dim": 16}, None),
    "qwen35moe": (
        "qwen3_5_moe_text",
        {"linear_value_head_dim": 16, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 32},
        "qwen3_5_moe",
    ),
    "mistral3": (
        "ministral3",
        {
            "sliding_window": None,
            "rope_parameters": _YARN | {"llama_4_scaling_beta": 0.1, "mscale": 1.0, "mscale_all_dim": 1.0},
        },
        "mistral3",
    ),
}


def save_gemma_tokenizer(folder):
    from tokenizers import Tokenizer, decoders, models, normalizers, trainers
    from transformers import PreTrainedTokenizerFast

    learner = Tokenizer(models.BPE())
    learner.train_from_iterator(["the▁statement▁is▁a▁test"], trainers.BpeTrainer(vocab_size=30))
    learned = json.loads(learner.to_str())["model"]
    texts = ["<pad>", "<bos>", "<eos>", *(f"<0x{byte:02X}>" for byte in range(256)), *learned["vocab"]]
    texts += [f"<unused{index}>" for index in range(300 - len(texts))]
    vocabulary, merges = {text: token for token, text in enumerate(texts)}, list(map(tuple, learned["merges"]))
    backend = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    named = {"pad_token": "<pad>", "bos_token": "<bos>", "eos_token": "<eos>", "add_bos_token": True}
    PreTrainedTokenizerFast(tokenizer_object=backend, **named).save_pretrained(folder)


def main(source):
    sys.path[:0] = [source, f"{source}/gguf-py"]  # before anything imports the released gguf package
    converter, base = map(importlib.import_module, ["convert_hf_to_gguf", "conversion.base"])
    import torch
    from safetensors.torch import save_file
    from transformers import AutoTokenizer

    from tests.checkpoints import reference_logprobs, save_checkpoint, to_mxfp4
    from tests.loader.conftest import PROMPT
    from tests.models.registry import EXAMPLES, WRAPPERS

    expected = {}
    for name, (example, changes, wrapper) in FILES.items():
        settings = EXAMPLES[example].settings | _SMALL | changes
        multimodal = wrapper and WRAPPERS[wrapper][1] | {"model_type": wrapper}
        with tempfile.TemporaryDirectory() as scratch:
            folder = save_checkpoint(Path(scratch), EXAMPLES[example].model_type, multimodal=multimodal, **settings)
            if name == "gpt-oss":
                to_mxfp4(folder)
            if name.startswith("gemma4"):
                save_gemma_tokenizer(folder)
            arguments = [
                "",
                scratch,
                "--outtype",
                "q8_0" if "q8_0" in name else "bf16",
                "--outfile",
                str(CONVERTED / f"{name}.gguf"),
            ]
            arguments += ["--model-name", name] + ["--no-mtp"] * name.startswith("qwen35")
            # The converter knows only published vocabularies.
            with (
                mock.patch("sys.argv", arguments),
                mock.patch.object(base.TextModel, "get_vocab_base_pre", lambda *_: "gpt-2"),
            ):
                converter.main()
            expected[name] = reference_logprobs(folder, PROMPT[: 1 - LOGIT_ROWS], [*PROMPT[1 - LOGIT_ROWS :], 0])
            expected[f"{name}.ids"] = torch.tensor(AutoTokenizer.from_pretrained(folder).encode(TEXT))
    save_file(expected, CONVERTED / "expected.safetensors")


if __name__ == "__main__":
    main(sys.argv[1])
