"""Grammars, through llguidance."""

import json
import threading
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

import llguidance

from hicache.errors import RequestError
from hicache.sampler.draw import Draw
from hicache.sampler.params import SamplingParams
from hicache.workers import Workers

MAX_GRAMMAR_CHARS = 1 << 20

Part = dict[str, Any]  # one of llguidance's grammars: Lark text or a JSON schema

_CACHED_GRAMMARS = 64
_LIMITS = llguidance.LLParserLimits(max_items_in_row=50_000, verbose_errors=False)
_STACK_BYTES = 512 << 20  # llguidance recurses for each rule, and an overflow would end the process
_STACK_SIZE_LOCK = threading.Lock()
_JSON_WHITESPACE = r"[ ]|\n[ \t]{0,24}"  # room to indent, and none to go on for ever


def json_part(schema: Mapping[str, Any], lenient: bool = False) -> Part:
    """`lenient` passes over the keywords that cannot be enforced, instead of refusing them."""
    return {"json_schema": {**schema, "x-guidance": {"whitespace_pattern": _JSON_WHITESPACE, "lenient": lenient}}}


def requested_part(params: SamplingParams) -> Part | None:
    if params.json_schema is not None:
        return json_part(params.json_schema)
    if params.regex is not None:
        return {"lark_grammar": f"start: /{llguidance.regex_to_lark(params.regex, '')}/"}
    if params.choice is not None:
        return {"lark_grammar": "start: CHOICE\nCHOICE: " + " | ".join(map(literal, params.choice))}
    if params.grammar is None:
        return None
    _check_size(params.grammar)
    try:
        return {"lark_grammar": llguidance.grammar_from("gbnf", params.grammar)}  # which lets Lark through
    except (ValueError, RecursionError) as error:
        raise RequestError(str(error)[:300], "grammar") from None


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


@dataclass
class GrammarRule:
    matcher: llguidance.LLMatcher

    def shape(self, draw: Draw) -> None:
        allowed = self.matcher.compute_bitmask()
        # A matcher that has run out of fuel allows the end, which would pass for a valid reply.
        draw.allowed = bytes(len(allowed)) if self.matcher.is_error() else allowed

    def advance(self, token: int) -> None:
        self.matcher.consume_token(token)

    def fork(self) -> Self:
        return type(self)(self.matcher.deep_copy())


class GrammarCompiler:
    """For one tokenizer. Compiling releases the GIL, and the caller waits for it."""

    def __init__(self, tokenizer_json: str, vocab_size: int, eos_tokens: Collection[int]) -> None:
        try:
            self._tokenizer = llguidance.LLTokenizer(tokenizer_json, vocab_size, sorted(eos_tokens))
        except ValueError as error:
            raise RequestError(f"grammars do not work with this model's tokenizer: {error}") from None
        self._compiled = lru_cache(_CACHED_GRAMMARS)(self._compile)

    def is_special(self, token: int) -> bool:
        """A grammar names such a token by its id, and no text matches it."""
        return self._tokenizer.is_special_token(token)

    def rule(self, parts: list[Part], tenant: bytes) -> GrammarRule:
        """The first part is the start, and may name the others. A tenant cannot tell what another has compiled."""
        return GrammarRule(self._compiled(json.dumps({"grammars": parts}), tenant).deep_copy())

    def _compile(self, grammar: str, _tenant: bytes) -> llguidance.LLMatcher:
        _check_size(grammar)
        with _thread_with_deep_stack() as thread:
            matcher = thread.submit(
                llguidance.LLMatcher, self._tokenizer, grammar, log_level=0, limits=_LIMITS
            ).result()
            thread.submit(matcher.compute_bitmask).result()  # the first is the slow one
        if matcher.is_error():
            raise RequestError(f"the grammar or schema cannot be used: {' '.join(matcher.get_error().split())[:300]}")
        return matcher


def _thread_with_deep_stack() -> Workers:
    with _STACK_SIZE_LOCK:
        usual_bytes = threading.stack_size(_STACK_BYTES)
        try:
            return Workers(1, "hicache-compile")
        finally:
            threading.stack_size(usual_bytes)


def _check_size(grammar: str) -> None:
    if len(grammar) > MAX_GRAMMAR_CHARS:
        raise RequestError(f"a grammar or schema may have at most {MAX_GRAMMAR_CHARS:,} characters")
