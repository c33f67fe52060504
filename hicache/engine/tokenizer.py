"""Text to tokens and back, and chat templates."""

import contextlib
import functools
import re
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import tokenizers
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from hicache.errors import ConfigError, RequestError

Message = Mapping[str, Any]

_BYTE_OF_CHARACTER = {character: byte for byte, character in bytes_to_unicode().items()}


class Tokenizer:
    def __init__(self, wrapper: Any, chat_template: str | None = None) -> None:
        """`wrapper` is one of Transformers' tokenizers."""
        self._wrapper = wrapper
        self._backend: tokenizers.Tokenizer = self._wrapper.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        added = self._backend.get_added_tokens_decoder()
        self._special_ids = {token.content: index for index, token in added.items() if token.special}
        longest_first = sorted(self._special_ids, key=len, reverse=True)
        self._special_text = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._chat_template = _read_template(chat_template) if chat_template else self._wrapper.chat_template
        self._longest_token_chars = max(map(len, self._backend.get_vocab()))
        self.eos_token: int | None = self._wrapper.eos_token_id
        with contextlib.suppress(RequestError):  # compile the template now, not in the first request
            self._render([{"role": "user", "content": ""}])

    @staticmethod
    def load(folder: Path, chat_template: str | None = None) -> "Tokenizer":
        try:
            wrapper = AutoTokenizer.from_pretrained(folder)
        except Exception as error:  # Transformers and tokenizers raise many kinds, bare Exception included
            raise ConfigError(f"cannot load a tokenizer from {folder}: {str(error).splitlines()[0]}") from error
        if len(wrapper) <= len(wrapper.added_tokens_decoder):  # what Transformers makes of a folder without one
            raise ConfigError(f"{folder} holds no tokenizer; name one with --tokenizer")
        return Tokenizer(wrapper, chat_template)

    def encode(self, text: str, max_tokens: int) -> list[int]:
        self._check(text, max_tokens)
        return _encode(self._backend, text, add_special_tokens=True)

    def encode_chat(self, messages: Sequence[Message], max_tokens: int, start_reply: bool = True) -> list[int]:
        """Only the template can write special tokens; in a message they stay plain text."""
        marker = secrets.token_hex(16)
        # Splitting each special token with a marker lets it pass through the template unseen.
        text = self._render([self._mark(message, marker) for message in messages], start_reply)
        self._check(text.replace(marker, ""), max_tokens)
        if marker not in text:
            return _encode(self._backend, text)
        pieces = self._special_text.split(text)
        tokens = _encode(self._plain_backend, pieces[0].replace(marker, ""))
        for special, piece in zip(self._special_text.findall(text), pieces[1:], strict=True):
            tokens += [self._special_ids[special], *_encode(self._plain_backend, piece.replace(marker, ""))]
        return tokens

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._backend.decode(tokens, skip_special_tokens=True))

    def excerpt(self, tokens: Sequence[int]) -> str:
        """Special tokens included."""
        return str(self._backend.decode(tokens, skip_special_tokens=False))

    def token_bytes(self, token: int) -> bytes:
        """What one token adds to a text, which may be part of a character."""
        piece: str = self._backend.id_to_token(token) or ""
        if re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        if isinstance(self._backend.decoder, tokenizers.decoders.ByteLevel) and set(piece) <= _BYTE_OF_CHARACTER.keys():
            return bytes(map(_BYTE_OF_CHARACTER.__getitem__, piece))
        return piece.replace("▁", " ").encode()

    def _render(self, messages: list[Message], start_reply: bool = True) -> str:
        if not self._chat_template:
            raise RequestError("this model has no chat template; give one with --chat-template", "messages")
        template = self._chat_template if isinstance(self._chat_template, str) else None
        try:
            return str(
                self._wrapper.apply_chat_template(
                    messages, chat_template=template, add_generation_prompt=start_reply, tokenize=False
                )
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise RequestError(f"the chat template refused these messages: {error}", "messages") from error

    def _mark(self, value: Any, marker: str) -> Any:
        if isinstance(value, str):
            return self._special_text.sub(lambda found: found[0][:1] + marker + found[0][1:], value)
        if isinstance(value, Mapping):
            return {self._mark(key, marker): self._mark(item, marker) for key, item in value.items()}
        return [self._mark(item, marker) for item in value] if isinstance(value, list | tuple) else value

    @functools.cached_property
    def _plain_backend(self) -> tokenizers.Tokenizer:
        plain = tokenizers.Tokenizer.from_str(self._backend.to_str())
        plain.encode_special_tokens = True
        return plain

    def _check(self, text: str, max_tokens: int) -> None:
        """Refuse a huge text before spending seconds and gigabytes on its tokens."""
        if (fewest_tokens := len(text) // self._longest_token_chars) > max_tokens:
            raise context_exceeded(f"at least {fewest_tokens}", max_tokens)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"the prompt is not valid Unicode at character {error.start}") from None


def context_exceeded(prompt_tokens: int | str, context_tokens: int) -> RequestError:
    return RequestError(
        f"This model's maximum context length is {context_tokens} tokens, including at least one for the reply, "
        f"but the prompt has {prompt_tokens} tokens.",
        code="context_length_exceeded",
    )


def _encode(backend: tokenizers.Tokenizer, text: str, add_special_tokens: bool = False) -> list[int]:
    # Unlike `encode`, the batch call skips offsets and releases the GIL.
    tokens: list[int] = backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
    return tokens


def _read_template(template_or_path: str) -> str:
    if "{" in template_or_path:
        return template_or_path
    try:
        return Path(template_or_path).expanduser().read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigError(f"cannot read the chat template {template_or_path}: {error}") from error
