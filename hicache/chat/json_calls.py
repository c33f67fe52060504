"""The ways of writing tool calls whose arguments are JSON."""

import json
from collections.abc import Mapping
from typing import Any, Protocol

from hicache.chat.conversation import Schema
from hicache.chat.lark import Lark
from hicache.chat.reading import Parts, Reader, Reading
from hicache.sampler.grammar import literal

Functions = Mapping[str, Schema]

_ARGUMENT_KEYS = ("arguments", "parameters")


class CallSyntax(Protocol):
    opening: str  # empty if a call can only be the whole answer
    markup: str  # holds every special token that `read` must see

    def read(self, text: Reader, parts: Parts) -> Reading[bool]:
        """Starts after the opening; returns whether a call was there."""

    def grammar(self, lark: Lark, functions: Functions, several: bool) -> str:
        """Starts after the first opening."""


class Hermes:
    """<tool_call>{"name": …, "arguments": …}</tool_call>"""

    opening, markup = "<tool_call>", "<tool_call></tool_call>"

    def read(self, text: Reader, parts: Parts) -> Reading[bool]:
        is_call = yield from _read_object(text, parts)
        yield from text.accept("</tool_call>")
        return is_call

    def grammar(self, lark: Lark, functions: Functions, several: bool) -> str:
        call = f'"\\n" {_object_grammar(lark, functions, "arguments")} "\\n" {lark.spell("</tool_call>")}'
        return f'{call} ("\\n" {lark.spell(self.opening)} {call})*' if several else call


class Llama:
    """{"name": …, "parameters": …}, with nothing around it. Its templates take one call in a turn."""

    opening = markup = ""

    def read(self, text: Reader, parts: Parts) -> Reading[bool]:
        is_call = goes_on = yield from _read_object(text, parts, must_be_known=True)
        while goes_on and (yield from text.accept(";")):
            goes_on = yield from _read_object(text, parts)
        return is_call

    def grammar(self, lark: Lark, functions: Functions, several: bool) -> str:
        return _object_grammar(lark, functions, "parameters")


class MistralList:
    """[TOOL_CALLS][{"name": …, "arguments": …}, …]"""

    opening = markup = "[TOOL_CALLS]"

    def read(self, text: Reader, parts: Parts) -> Reading[bool]:
        is_call = goes_on = bool((yield from text.accept("["))) and (yield from _read_object(text, parts))
        while goes_on and (yield from text.accept(",", "]")) == ",":
            goes_on = yield from _read_object(text, parts)
        return is_call

    def grammar(self, lark: Lark, functions: Functions, several: bool) -> str:
        call = _object_grammar(lark, functions, "arguments")
        return f'(" [" | "[") {call} ' + (f'(", " {call})* "]"' if several else '"]"')


class MistralNamed:
    """[TOOL_CALLS]name[ARGS]{…}, in some releases with [CALL_ID]id after the name."""

    opening, markup = "[TOOL_CALLS]", "[TOOL_CALLS][CALL_ID][ARGS]"

    def read(self, text: Reader, parts: Parts) -> Reading[bool]:
        head, marker = yield from text.collect("[ARGS]")
        if marker:
            parts.begin_call(head.partition("[CALL_ID]")[0].strip())
            yield from text.json_text(parts.add_arguments)
        return bool(marker)

    def grammar(self, lark: Lark, functions: Functions, several: bool) -> str:
        middle = f"({lark.spell('[CALL_ID]')} /[0-9A-Za-z]{{9}}/)? {lark.spell('[ARGS]')}"
        call = lark.either(f"{literal(name)} {middle} {lark.arguments(one)}" for name, one in functions.items())
        return f"{call} ({lark.spell(self.opening)} {call})*" if several else call


def _read_object(text: Reader, parts: Parts, must_be_known: bool = False) -> Reading[bool]:
    """The arguments are streamed if the name comes first."""
    fields: dict[str, Any] = {}
    is_streamed, separator = False, (yield from text.accept("{"))

    def is_named() -> bool:
        return isinstance(name := fields.get("name"), str) and (name in parts.functions or not must_be_known)

    while separator in ("{", ","):
        key = yield from text.json()
        if key not in ("name", "type", "id", *_ARGUMENT_KEYS) or not (yield from text.accept(":")):
            break
        if key in _ARGUMENT_KEYS and is_named() and not is_streamed and (yield from text.peek("{")):
            is_streamed = True
            parts.begin_call(fields["name"])
            yield from text.json_text(parts.add_arguments)
        else:
            fields[key] = yield from text.json()
        separator = yield from text.accept(",", "}")
    if not is_streamed and separator == "}" and is_named():
        parts.add_call(fields["name"], fields.get("arguments") or fields.get("parameters"))
        return True
    return is_streamed


def _object_grammar(lark: Lark, functions: Functions, key: str) -> str:
    heads = (literal(f'{{"name": {json.dumps(name)}, "{key}": ') for name in functions)
    return lark.either(
        f'{head} {lark.arguments(one)} "}}"' for head, one in zip(heads, functions.values(), strict=True)
    )
