"""A GGUF model's vocabulary as the tokenizer that it was made from."""

from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from hicache.errors import ConfigError
from hicache.loader.gguf.file import GgufModel

_SPACE = "▁"

_CONTRACTION, _LEAD = "(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORD = f"{_LEAD}(?:{_UPPER}*{_LOWER}+)|{_LEAD}(?:{_UPPER}+{_LOWER}*)"
_SIGNS, _BLANKS = r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|\s+(?!\S)|\s+"
_LLAMA3, _QWEN2 = (
    rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{digits}|{_SIGNS}[\r\n]*|{_BLANKS}" for digits in ("{1,3}", "")
)
_QWEN35 = rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_BLANKS}"
_TEKKEN = rf"{_CASED_WORD}|\p{{N}}|{_SIGNS}[\r\n/]*|{_BLANKS}"
_GPT4O = rf"(?:{_CASED_WORD}){_CONTRACTION}?|\p{{N}}{{1,3}}|{_SIGNS}[\r\n/]*|{_BLANKS}"

# How a byte-level vocabulary cuts text before merging, by the file's name for it.
_SPLITS = {
    **dict.fromkeys(["gpt-2", "phi-2"], [_GPT2]),
    **dict.fromkeys(["smollm", "starcoder", "refact"], [r"\p{N}", _GPT2]),
    **dict.fromkeys(["llama-bpe", "llama3", "llama-v3", "dbrx", "smaug-bpe"], [_LLAMA3]),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], [_QWEN2]),
    "qwen35": [_QWEN35],
    "tekken": [_TEKKEN],
    "gpt-4o": [_GPT4O],
}
_PREFERS_WHOLE_WORDS = {"llama-bpe", "llama3", "llama-v3", "tekken"}


def gguf_tokenizer(model: GgufModel) -> PreTrainedTokenizerFast:
    kind, texts = model.require("tokenizer.ggml.model"), model.require("tokenizer.ggml.tokens")
    if kind not in ("gpt2", "llama", "gemma4"):
        raise ConfigError(f"the GGUF tokenizer {kind!r} is not supported; name the original with --tokenizer")
    keys = {key.removeprefix("tokenizer.ggml."): value for key, value in model.metadata.items()}
    types = keys.get("token_type") or [TokenType.NORMAL] * len(texts)
    try:
        if kind != "gpt2":  # the converter spells out the spaces of some tokens
            texts = [text.replace(" ", _SPACE) for text in texts]
        backend = (_byte_level if kind == "gpt2" else _sentence_piece)(keys, texts, types)
        backend.add_tokens(
            [
                AddedToken(text, special=own != TokenType.USER_DEFINED, normalized=False)
                for text, own in zip(texts, types, strict=True)
                if own in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED) and text.strip(_SPACE)
            ]
        )
        ids = {name: keys[f"{name}_token_id"] for name in ("bos", "eos") if f"{name}_token_id" in keys}
        if "bos" in ids and keys.get("add_bos_token", kind == "llama" or keys.get("pre") in _PREFERS_WHOLE_WORDS):
            start = {"id": "start", "ids": [ids["bos"]], "tokens": [texts[ids["bos"]]]}
            backend.post_processor = processors.TemplateProcessing(single="start $A", special_tokens=[start])
        named = {f"{name}_token": texts[token] for name, token in ids.items()}
    except ConfigError:
        raise
    except Exception as error:  # tokenizers raises bare Exception
        raise ConfigError(f"the tokenizer in {model.paths[0]} is not valid: {error!r}") from error
    template = model.metadata.get("tokenizer.chat_template")
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **named)


def _vocabulary(texts: list[str]) -> dict[str, int]:
    return {text: token for token, text in enumerate(texts)}


def _byte_level(keys: dict[str, Any], texts: list[str], _types: list[int]) -> Tokenizer:
    if (name := keys.get("pre")) not in _SPLITS:
        raise ConfigError(f"the GGUF pre-tokenizer {name!r} is not supported; name the original with --tokenizer")
    merges = [tuple(merge.split(" ")) for merge in keys.get("merges", [])]
    backend = Tokenizer(models.BPE(_vocabulary(texts), merges, ignore_merges=name in _PREFERS_WHOLE_WORDS))
    if _SPLITS[name] in ([_QWEN2], [_QWEN35]):
        backend.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _SPLITS[name]]
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(False, use_regex=False)])
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentence_piece(keys: dict[str, Any], texts: list[str], types: list[int]) -> Tokenizer:
    """SentencePiece joins the two neighbours that make the best-scored piece, which is BPE with every such merge."""
    vocabulary, scores = _vocabulary(texts), keys["scores"]
    pieces = [token for token, own in enumerate(types) if own in (TokenType.NORMAL, TokenType.USER_DEFINED)]
    merges = [tuple(merge.split(" ")) for merge in keys.get("merges", []) if keys["model"] == "gemma4"] or [
        (text[:cut], text[cut:])
        for text in (texts[token] for token in sorted(pieces, key=lambda token: -scores[token]))
        for cut in range(len(text) - 1, 0, -1)
        if text[:cut] in vocabulary and text[cut:] in vocabulary
    ]
    unknown = texts[types.index(TokenType.UNKNOWN)] if TokenType.UNKNOWN in types else None
    backend = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    prefixed = keys.get("add_space_prefix", True)
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend(_SPACE)] * prefixed + [normalizers.Replace(" ", _SPACE)]
    )
    joined = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(joined + [decoders.Strip(" ", 1)] * prefixed)
    return backend
