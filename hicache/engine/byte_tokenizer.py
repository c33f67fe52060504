"""A tokenizer for models that come without one: each byte of a text is a token."""

import tokenizers
from transformers import PreTrainedTokenizerFast

_SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def byte_tokenizer(vocab_size: int) -> PreTrainedTokenizerFast:
    """The ids beyond the bytes decode to their own numbers, so that every token has a text."""
    pieces = _SPECIAL_TOKENS + sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    pieces += [f"<{token}>" for token in range(len(pieces), vocab_size)]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: token for token, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(_SPECIAL_TOKENS)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>", chat_template=_CHAT_TEMPLATE)
