"""Tiny random checkpoints, written by Transformers."""

import random

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from hicache.engine.byte_tokenizer import byte_tokenizer

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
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
