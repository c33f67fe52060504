"""The ways of writing tool calls whose arguments are pairs of a name and a value, with strings left unescaped."""

import json
from collections.abc import Iterator
from typing import Any

from hicache.chat.conversation import Schema
from hicache.chat.json_calls import Functions
from hicache.chat.lark import Lark, properties_of
from hicache.chat.reading import Parts, Reader, Reading, loads_or_text
from hicache.sampler.grammar import literal

_PLAIN_STRING_KEYWORDS = {"type", "enum", "title", "description", "default", "examples"}
_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}  # as Qwen's template prints them
_QUOTE = '<|"|>'
_MAX_DEPTH = 64


class QwenXml:
    """<tool_call><function=name><parameter=key>value</parameter></function></tool_call>, a line for each part."""

    opening, markup = "<tool_call>", "<tool_call></tool_call>"

    def read(self, text: Reader, parts: Parts) -> Reading[bool]:
        if not (yield from text.accept("<function=")):
            return False
        name, marker = yield from text.collect(">")
        if not marker:
            return False
        parts.begin_call(name)
        schemas, separator = properties_of(parts.functions.get(name, {})), "{"
        while (yield from text.accept("<parameter=")):
            key, _ = yield from text.collect(">")
            raw, _ = yield from text.collect("</parameter>")
            value = _typed(raw.removeprefix("\n").removesuffix("\n"), schemas.get(key), parts.follows_grammar)
            parts.add_arguments(separator + json.dumps({key: value}, ensure_ascii=False)[1:-1])
            separator = ", "
        if (yield from text.accept("</function>", "</tool_call>")):  # a call that was cut short stays invalid JSON
            parts.add_arguments("{}" if separator == "{" else "}")
        yield from text.accept("</tool_call>")
        return True

    def grammar(self, lark: Lark, functions: Functions, several: bool) -> str:
        def body(name: str, function: Schema) -> str:
            expression, closing = literal(f"\n<function={name}>\n"), "\n</parameter>\n"
            for key, value, times in _values(lark, function, "", closing, closing):
                expression += " (" + literal(f"<parameter={key}>\n") + f" {value}){times}"
            return expression

        bodies = lark.either(body(name, function) for name, function in functions.items())
        call = f'{bodies} "</function>\\n" {lark.spell("</tool_call>")}'
        return f'{call} ("\\n" {lark.spell(self.opening)} {call})*' if several else call


class Gemma:
    """<|tool_call>call:name{key:<|"|>text<|"|>,other:1}<tool_call|>"""

    opening, markup = "<|tool_call>", f"<|tool_call>{_QUOTE}<tool_call|>"

    def read(self, text: Reader, parts: Parts) -> Reading[bool]:
        if not (yield from text.accept("call:")):
            return False
        name, marker = yield from text.collect("{")
        arguments = yield from _read_pairs(text, 0)
        if is_call := bool(marker and (yield from text.accept("<tool_call|>"))):
            parts.add_call(name.strip(), arguments)
        return is_call

    def grammar(self, lark: Lark, functions: Functions, several: bool) -> str:
        def body(name: str, function: Schema) -> str:
            # `started` follows a pair and `rest` does not, so that commas fall only between pairs.
            started = rest = ""
            for key, value, times in sorted(
                _values(lark, function, _QUOTE, _QUOTE, ""), reverse=True
            ):  # as in its template
                pair = f"{literal(key + ':')} {value}"
                rest = lark.either([f"{pair} {started}", *([rest or '""'] if times else [])])
                started = lark.either([f'("," {pair}){times} {started}'])
            return f'{literal(f"call:{name}" + "{")} {rest} "}}"'

        call = f"{lark.either(body(name, one) for name, one in functions.items())} {lark.spell('<tool_call|>')}"
        return f"{call} ({lark.spell(self.opening)} {call})*" if several else call


def _is_plain_string(schema: Any) -> bool:
    if not isinstance(schema, dict) or schema.get("type") != "string" or schema.keys() - _PLAIN_STRING_KEYWORDS:
        return False
    return isinstance(options := schema.get("enum", []), list) and all(isinstance(one, str) for one in options)


def _values(
    lark: Lark, function: Schema, before_text: str, after_text: str, after_json: str
) -> Iterator[tuple[str, str, str]]:
    """Each parameter's name, the grammar of its value, and a `?` if it is optional. All but plain strings are JSON."""
    parameters = function.get("parameters") or {}
    definitions = {key: parameters[key] for key in ("$defs", "definitions") if key in parameters}
    required = parameters.get("required")
    for key, schema in properties_of(function).items():
        if not _is_plain_string(schema):
            value = f"{lark.json({**definitions, 'allOf': [schema]}, function)} {lark.spell(after_json)}"
        elif options := schema.get("enum"):
            value = lark.either(lark.spell(before_text + option + after_text) for option in options)
        else:
            value = f"{lark.spell(before_text)} {lark.text_until(after_text)}"
        yield key, value, "" if isinstance(required, list) and key in required else "?"


def _typed(raw: str, schema: Any, follows_grammar: bool) -> Any:
    """A model writes every string as it is, and the grammar only the plain ones."""
    types = _types(schema)
    if _is_plain_string(schema) or (types - {"null"} == {"string"} and not follows_grammar):
        return None if "null" in types and raw in ("null", "None") else raw
    return _PYTHON_CONSTANTS[raw] if raw in _PYTHON_CONSTANTS else loads_or_text(raw)


def _types(schema: Any) -> set[str]:
    if isinstance(schema, list):
        return set().union(*map(_types, schema))
    if isinstance(schema, dict):
        return _types([schema.get("type"), schema.get("anyOf")])
    return {schema} if isinstance(schema, str) else set()


def _read_pairs(text: Reader, depth: int) -> Reading[dict[str, Any]]:
    """Starts after the brace."""
    pairs: dict[str, Any] = {}
    while not (yield from text.accept("}")):
        if (yield from text.peek('"')):
            key = str((yield from text.json()))
            marker = yield from text.accept(":")
        else:
            key, marker = yield from text.collect(":")
            key = key.replace(_QUOTE, "").strip()
        if not marker:
            break
        pairs[key] = yield from _read_value(text, depth + 1)
        yield from text.accept(",")
    return pairs


def _read_value(text: Reader, depth: int) -> Reading[Any]:
    opening = (yield from text.accept(_QUOTE, "{", "[")) if depth < _MAX_DEPTH else None
    if opening == _QUOTE:
        return (yield from text.collect(_QUOTE))[0]
    if opening == "{":
        return (yield from _read_pairs(text, depth))
    if not opening:
        return (yield from text.json())
    items, separator = [], (yield from text.accept("]")) or ","
    while separator == ",":
        items.append((yield from _read_value(text, depth + 1)))
        separator = (yield from text.accept(",", "]")) or ""
    return items
