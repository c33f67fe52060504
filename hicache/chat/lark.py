"""Writes the grammar of a reply, in llguidance's Lark."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from hicache.chat.conversation import Schema, Tool
from hicache.sampler.grammar import Part, json_part, literal

TEXT = "TEXT?"
SPACE = r"/[ \n]{1,4}/?"

_JSON_TYPES = ("string", "number", "integer", "boolean", "array", "object")


class Lark:
    """Each method returns an expression."""

    def __init__(self, special_ids: Mapping[str, int]) -> None:
        """`special_ids` has the tokens that no text matches."""
        self._special_ids = special_ids
        self._special = re.compile(f"({'|'.join(map(re.escape, special_ids)) or '(?!)'})")
        self._rules = ["TEXT: /(?s:.+)/"]
        self._parts: list[Part] = []

    def spell(self, markup: str) -> str:
        pieces = filter(None, self._special.split(markup))
        return " ".join(f"<[{self._special_ids[one]}]>" if one in self._special_ids else literal(one) for one in pieces)

    def text_until(self, markup: str) -> str:
        """Any text, and then the markup."""
        if not (head := self._special.split(markup)[0]):
            return f"{TEXT} {self.spell(markup)}"
        name = f"until{len(self._rules)}"
        self._rules.append(f"{name}[lazy]: /(?s:.*)/ {literal(head)}")
        return f"{name} {self.spell(markup[len(head) :])}"

    def either(self, expressions: Iterable[str]) -> str:
        """A rule of its own, so that it can be used twice at no cost."""
        body = " | ".join(expressions)  # which may add rules
        self._rules.append(f"either{len(self._rules)}: {body}")
        return self._rules[-1].partition(":")[0]

    def embed(self, part: Part) -> str:
        self._parts.append({"name": f"part{len(self._parts)}", **part})
        return f"@{self._parts[-1]['name']}"

    def json(self, schema: Schema, function: Schema) -> str:
        """Only a strict function is refused for a keyword that cannot be enforced."""
        return self.embed(json_part(schema, lenient=not function.get("strict")))

    def arguments(self, function: Schema) -> str:
        """A function that lists its parameters, or has none, takes no others unless it says so."""
        schema = function.get("parameters") or {"properties": {}}
        is_closed = "properties" in schema and not schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"}
        return self.json({"type": "object", "additionalProperties": not is_closed, **schema}, function)

    def finish(self, start: str) -> list[Part]:
        return [{"lark_grammar": "\n".join([f"start: {start}", *self._rules])}, *self._parts]


def properties_of(function: Schema) -> dict[str, Any]:
    properties = (function.get("parameters") or {}).get("properties")
    return properties if isinstance(properties, dict) else {}


def loosened(tool: Tool) -> Tool:
    """For a schema that cannot be compiled: unless the tool is strict, only its parameters' names and types stay."""
    if (function := tool["function"]).get("strict"):
        return tool
    properties = {
        name: {"type": schema["type"]} if isinstance(schema, dict) and schema.get("type") in _JSON_TYPES else {}
        for name, schema in properties_of(function).items()
    }
    required = (function.get("parameters") or {}).get("required")
    kept = [name for name in properties if isinstance(required, list) and name in required]
    parameters = {"properties": properties, "required": kept, "additionalProperties": not properties}
    return {"function": {"name": function["name"], "parameters": parameters}}
