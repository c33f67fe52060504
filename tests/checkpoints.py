"""Tiny random checkpoints, written by Transformers, and prompts and checks for them."""

import copy
import json
import os
import pydoc_data.topics
import random

import sentencepiece
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from hicache import SamplingParams
from hicache.engine.byte_tokenizer import byte_tokenizer

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROSE = "".join(pydoc_data.topics.topics.values())[:30_000]
VOCAB_SIZE = 259
PAGE_BYTES = 16384  # of the default shape
SHAPE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 96,
    "intermediate_size": 200,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 2048,
    "initializer_range": 0.15,
    "bos_token_id": None,
    "eos_token_id": 2,
}


def save_checkpoint(
    folder, model_type="llama", dtype=torch.bfloat16, seed=0, max_shard_size="1GB", multimodal=None, **settings
):
    """`multimodal` is the rest of the config of a model that holds this one as its text decoder."""
    torch.manual_seed(seed)
    config, kind = AutoConfig.for_model(model_type, **copy.deepcopy(SHAPE | settings)), AutoModelForCausalLM
    if multimodal:
        config, kind = (
            AutoConfig.for_model(**copy.deepcopy(multimodal), text_config=config),
            AutoModelForImageTextToText,
        )
    model = kind.from_config(config)
    # These start as constants, which would hide mistakes.
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1 or name.endswith("_bias"):
            tensor += 0.2 * torch.randn_like(tensor)
        if model_type.startswith("gemma4") and name.endswith("q_norm.weight"):
            tensor *= 0.2  # its scores have no other scale
        if name.endswith("A_log"):
            tensor.uniform_(-6, 0)  # so that some heads remember for hundreds of tokens
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    byte_tokenizer(VOCAB_SIZE).save_pretrained(folder)
    return folder


def to_mxfp4(folder):
    """Gives a gpt-oss checkpoint random experts in MXFP4. Returns the blocks and scales of each stack."""
    tensors, stacks = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}, {}
    for name in [name for name in tensors if name.endswith("_proj")]:
        count, inputs, outputs = tensors.pop(name).shape
        blocks = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
        stacks[name] = blocks, torch.randint(120, 123, blocks.shape[:3], dtype=torch.uint8)
        tensors[f"{name}_blocks"], tensors[f"{name}_scales"] = stacks[name]
    save_file(tensors, folder / "model.safetensors")
    # `dequantize` has Transformers decode them in plain torch.
    config = json.loads((folder / "config.json").read_text()) | {
        "quantization_config": {"quant_method": "mxfp4", "dequantize": True}
    }
    (folder / "config.json").write_text(json.dumps(config))
    return stacks


def save_adapter(model, folder, seed=0, **settings):
    """A random LoRA adapter, written by PEFT. Returns PEFT's model with it, in float32."""
    import peft  # slow to import

    torch.manual_seed(seed)
    config = peft.LoraConfig(
        **{"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "init_lora_weights": False} | settings
    )
    adapted = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32), config)
    adapted.save_pretrained(folder)
    return adapted.eval()


def save_sentencepiece(folder, vocab_size=400, **options):
    """A tokenizer.model like Llama's."""
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(PROSE.splitlines()),
            model_writer=file,
            model_type="bpe",
            vocab_size=vocab_size,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            minloglevel=2,
            **options,
        )
    return sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))


def random_tokens(count, seed):
    return random.Random(seed).choices(range(3, VOCAB_SIZE), k=count)


def reference_logprobs(folder, prompt, reply):
    """Transformers' float32 logprobs at each position of the reply."""
    kind = AutoModelForImageTextToText if "text_config" in AutoConfig.from_pretrained(folder) else AutoModelForCausalLM
    model = kind.from_pretrained(folder, dtype=torch.float32).float()
    with torch.no_grad():
        return model(torch.tensor([prompt + reply[:-1]]), logits_to_keep=len(reply)).logits[0].log_softmax(-1)


def assert_matches_transformers(folder, prompt, result, tolerance):
    expected = reference_logprobs(folder, prompt, result.token_ids)
    assert len(result.logprobs) == len(expected) > 0
    for sample, row in zip(result.logprobs, expected, strict=True):
        assert row.max() - row[sample.token] < tolerance, "not the greedy token, nor a near-tie"
        for token, logprob in [(sample.token, sample.logprob), *sample.top_logprobs]:
            assert abs(logprob - row[token]) < tolerance


def storage_stats(engine):
    return engine.cache_stats()["tiers"]["storage"]


def page_file(directory):
    """The file that holds the pages of a store with one prompt in it."""
    return max((path for path in directory.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)


def flip_stored_byte(directory):
    with page_file(directory).open("r+b") as file:
        file.seek(file.seek(0, os.SEEK_END) // 2 // 4096 * 4096 + 2000)
        byte = file.read(1)[0]
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ 1]))


PARAMS = SamplingParams(max_tokens=12, temperature=0.9, top_p=0.95, seed=5, logprobs=5, ignore_eos=True)
PROMPT = random_tokens(300, seed=0)  # 18 whole pages
OTHERS = [[seed + 2, *random_tokens(299, seed)] for seed in range(1, 7)]  # each with a first token of its own
