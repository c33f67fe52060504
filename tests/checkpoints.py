"""Tiny random checkpoints, written by Transformers, and prompts and checks for them."""

import os
import pydoc_data.topics
import random

import sentencepiece
import torch
from transformers import AutoConfig, AutoModelForCausalLM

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


def save_checkpoint(folder, model_type="llama", dtype=torch.bfloat16, seed=0, max_shard_size="1GB", **settings):
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SHAPE | settings))
    for parameter in model.parameters():
        if parameter.ndim == 1:  # norms and biases start as constants, which would hide mistakes
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    byte_tokenizer(VOCAB_SIZE).save_pretrained(folder)
    return folder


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
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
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
