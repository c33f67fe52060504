"""Turns a request's penalties, words and grammars into rules for the sampler."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from hicache.chat.conversation import Chat
from hicache.chat.formats import ReplyFormat
from hicache.chat.lark import Lark, loosened
from hicache.engine.sequence import Sampling
from hicache.engine.tokenizer import Tokenizer
from hicache.errors import ConfigError, RequestError
from hicache.sampler.grammar import GrammarCompiler, Part, requested_part
from hicache.sampler.params import SamplingParams
from hicache.sampler.rules import ReasoningBudget, Rule
from hicache.sampler.words import BannedWords, Blocklist, RequiredWords, Vocabulary

_ANY_LENGTH = 1 << 30


class Constraints:
    """What it needs of the vocabulary takes a second to build, so the first request that uses it does that."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        vocab_size: int,
        eos_tokens: frozenset[int],
        reply_format: ReplyFormat,
        banned_words_file: Path | None,
    ) -> None:
        self._tokenizer, self._vocab_size, self._eos_tokens = tokenizer, vocab_size, eos_tokens
        self._format = reply_format
        words = _read_words(banned_words_file) if banned_words_file else []
        self._blocklists = [Blocklist(words, self._vocabulary)] if words else []
        # The prompts of a batch share one.
        self._blocklist = functools.lru_cache(8)(lambda words, _tenant: Blocklist(words, self._vocabulary))

    def words(self, params: SamplingParams, sampling: Sampling, reply_tokens: int, tenant: bytes) -> Iterator[Rule]:
        own = [self._blocklist(tuple(params.banned_words), tenant)] if params.banned_words else []
        blocklists = self._blocklists + own
        yield from map(BannedWords, blocklists)
        if not params.required_words:
            return
        for word in params.required_words:
            if any(blocklist.occurs_in(word) for blocklist in blocklists):
                raise RequestError(f"{word!r} is both required and banned", "required_words")
        missing = {word.strip(): self._plain_tokens(f" {word.strip()}") for word in params.required_words}
        if (needed := sum(map(len, missing.values()))) > reply_tokens:
            raise RequestError(f"the required words take {needed} tokens, but the reply has room for {reply_tokens}")
        yield RequiredWords(self._tokenizer.token_bytes, missing, sampling.stop_tokens, reply_tokens)

    def reasoning_budget(self, params: SamplingParams, chat: Chat | None, prompt_end: str) -> Iterator[Rule]:
        if params.max_reasoning_tokens is not None and not chat:
            raise RequestError("max_reasoning_tokens applies only to a conversation", "max_reasoning_tokens")
        if params.max_reasoning_tokens is not None and (marks := self._format.reasoning):
            opening, closing = "" if marks.is_open(prompt_end) else marks.opening, marks.closing
            tokens, token_bytes = self._plain_tokens(closing), self._tokenizer.token_bytes
            yield ReasoningBudget(token_bytes, opening.encode(), closing.encode(), tokens, params.max_reasoning_tokens)

    def grammar(self, params: SamplingParams, chat: Chat | None, prompt_end: str, tenant: bytes) -> Iterator[Rule]:
        if not needs_grammar(params, chat):
            return
        if params.ignore_eos or params.required_words:
            raise RequestError("ignore_eos and required_words cannot be used with a grammar or with forced tool calls")
        if not self._eos_tokens:
            raise RequestError("a grammar needs a model with an end-of-text token")
        part = requested_part(params)
        if not chat:
            yield self._compiler.rule([part] if part else [], tenant)
        elif part and chat.continue_final_message:
            raise RequestError("a grammar or schema cannot be applied to a reply that has been started", "messages")
        else:
            try:
                yield self._reply_rule(chat, prompt_end, part, tenant)
            except RequestError:
                yield self._reply_rule(replace(chat, tools=list(map(loosened, chat.tools))), prompt_end, part, tenant)

    def _reply_rule(self, chat: Chat, prompt_end: str, answer: Part | None, tenant: bytes) -> Rule:
        lark = Lark(self._special_ids)
        start = self._format.grammar(lark, chat, prompt_end, lark.embed(answer) if answer else None)
        return self._compiler.rule(lark.finish(start), tenant)

    def _plain_tokens(self, text: str) -> Sequence[int]:
        tokens = self._tokenizer.encode(text, _ANY_LENGTH, add_special_tokens=False)
        # SentencePiece may add a space of its own.
        return tokens[1:] if b"".join(map(self._tokenizer.token_bytes, tokens[1:])) == text.encode() else tokens

    @functools.cached_property
    def _vocabulary(self) -> Vocabulary:
        special = set(self._tokenizer.special_ids.values())  # they leave no text, so a word can go on after one
        token_bytes = self._tokenizer.token_bytes
        return Vocabulary(b"" if token in special else token_bytes(token) for token in range(self._vocab_size))

    @functools.cached_property
    def _compiler(self) -> GrammarCompiler:
        return GrammarCompiler(self._tokenizer.to_json(), self._vocab_size, self._eos_tokens)

    @functools.cached_property
    def _special_ids(self) -> dict[str, int]:
        markup, added = self._format.markup or "", self._tokenizer.added_ids
        return {text: token for text, token in added.items() if text in markup and self._compiler.is_special(token)}


def needs_grammar(params: SamplingParams, chat: Chat | None) -> bool:
    return params.has_grammar or bool(chat and chat.constrains_calls())


def _read_words(path: Path) -> list[str]:
    try:
        return [line for line in path.expanduser().read_text("utf-8-sig").splitlines() if line.strip()]
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigError(f"cannot read the banned words in {path}, which must be UTF-8: {error}") from error
