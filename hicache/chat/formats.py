"""How a model lays out its reply. Each format can both parse a reply and write the grammar that forces one."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from transformers.utils.chat_parsing import ResponseParser

from hicache.chat.conversation import Chat
from hicache.chat.json_calls import CallSyntax
from hicache.chat.lark import SPACE, TEXT, Lark
from hicache.chat.reading import Parts, Reader, Reading
from hicache.errors import RequestError
from hicache.sampler.grammar import literal


class Reasoning(NamedTuple):
    opening: str
    closing: str

    def is_open(self, prompt_end: str) -> bool:
        return prompt_end.rstrip().endswith(self.opening)

    def grammar(self, lark: Lark, prompt_end: str, after: str = "") -> str:
        if prompt_end.rstrip().endswith(self.closing) and after:  # the template has turned reasoning off
            return ""
        rest = f"{lark.text_until(self.closing)} {after}"
        return rest if self.is_open(prompt_end) else f"({lark.spell(self.opening)} {rest})?"


class ReplyFormat(Protocol):
    @property
    def reasoning(self) -> Reasoning | None: ...

    @property
    def markup(self) -> str | None:
        """Holds every special token that `read` must see; None for all of them."""

    def read(self, prompt_end: str, text: Reader, parts: Parts) -> Reading[None]: ...

    def grammar(self, lark: Lark, chat: Chat, prompt_end: str, answer: str | None) -> str:
        """`answer` is the caller's own grammar, which applies to the content."""


@dataclass(frozen=True)
class Marked:
    """Perhaps reasoning, and then content with calls in it."""

    reasoning: Reasoning | None
    calls: CallSyntax

    @property
    def markup(self) -> str:
        return "".join([*(self.reasoning or ()), self.calls.markup])

    def read(self, prompt_end: str, text: Reader, parts: Parts) -> Reading[None]:
        if self.reasoning and (self.reasoning.is_open(prompt_end) or (yield from text.accept(self.reasoning.opening))):
            parts.is_reasoning = True
            yield from text.skip_space()
            yield from text.until(self.reasoning.closing, emit=parts.add_text, trim=True)
            parts.is_reasoning = False
            yield from text.skip_space()
        if parts.functions and self.calls.opening:
            while (yield from text.until(self.calls.opening, emit=parts.add_text, trim=True)):
                yield from self._read_call(text, parts, text.text[text.emitted_to : text.at])
        elif parts.functions:
            yield from self._read_call(text, parts, "")
        yield from text.until(emit=parts.add_text)

    def grammar(self, lark: Lark, chat: Chat, prompt_end: str, answer: str | None) -> str:
        reasoning = self.reasoning.grammar(lark, prompt_end, SPACE) if self.reasoning else ""
        if not (functions := chat.functions()):
            return f"{reasoning} {answer}"
        opening, calls = self.calls.opening, self.calls.grammar(lark, functions, chat.may_call_several)
        if chat.must_call or answer:
            options = [f"{lark.spell(opening)} {calls}", *([answer] if answer and not chat.must_call else [])]
        elif opening:
            options = [f"{lark.text_until(opening)} {calls}", TEXT]
        else:
            options = [calls, r"/[^{\s](?s:.*)/"]
        return f"{reasoning} {lark.either(options)}"

    def _read_call(self, text: Reader, parts: Parts, opening: str) -> Reading[None]:
        """What turns out to be no call is content."""
        start = text.at
        if (yield from self.calls.read(text, parts)):
            yield from text.skip_space()
        else:
            text.at = start
            parts.add_text(opening)


class Harmony:
    """gpt-oss's: messages whose headers name a channel, and for a call its recipient."""

    reasoning = Reasoning("<|channel|>analysis<|message|>", "<|end|><|start|>assistant")
    markup = "<|start|><|channel|><|constrain|><|message|><|end|>"

    def read(self, prompt_end: str, text: Reader, parts: Parts) -> Reading[None]:
        is_at_header = prompt_end.endswith("<|start|>assistant")
        while is_at_header or (yield from text.until("<|end|>", emit=parts.add_text)):
            header, marker = yield from text.collect("<|message|>")
            recipient = re.search(r"to=functions\.([^\s<]+)", header)
            is_at_header, parts.is_reasoning = bool(marker and recipient), "<|channel|>analysis" in header
            if marker and recipient:
                parts.begin_call(recipient[1])
                yield from text.until("<|end|>", emit=parts.add_arguments)

    def grammar(self, lark: Lark, chat: Chat, prompt_end: str, answer: str | None) -> str:
        if not prompt_end.endswith("<|start|>assistant"):
            return answer or TEXT
        options = [] if chat.must_call else [f"{lark.spell('<|channel|>final<|message|>')} {answer or TEXT}"]
        for name, function in chat.functions().items():
            header = f"{lark.spell('<|channel|>')} {literal(f'commentary to=functions.{name} ')}"
            options.append(f"{header} {lark.spell('<|constrain|>json<|message|>')} {lark.arguments(function)}")
        return f"{self.reasoning.grammar(lark, prompt_end)} {lark.either(options)}"


@dataclass(frozen=True)
class Shipped:
    """A format that we do not know, parsed by Transformers from the model's own response template."""

    template: dict[str, Any]
    reasoning = markup = None

    def read(self, prompt_end: str, text: Reader, parts: Parts) -> Reading[None]:
        tools = [{"type": "function", "function": function} for function in parts.functions.values()]
        try:
            parser = ResponseParser(self.template, prefix=prompt_end, tools=tools)
            while True:
                _take_events(parser.feed(text.text[text.at :]), parts)
                text.at = len(text.text)
                if text.has_ended:
                    return _take_events(parser.finalize()[1], parts)
                yield
        except (ValueError, KeyError, TypeError, RecursionError):  # the reply does not follow the template
            parts.is_reasoning = False
            yield from text.until(emit=parts.add_text)

    def grammar(self, lark: Lark, chat: Chat, prompt_end: str, answer: str | None) -> str:
        if chat.functions() or not answer:
            raise RequestError("this model's tool calls cannot be forced; name their format with --tool-call-parser")
        return answer


def _take_events(events: list[dict[str, Any]], parts: Parts) -> None:
    for event in events:
        if event["type"] == "region_chunk" and event["field"] != "tool_calls":
            parts.is_reasoning = event["field"] != "content"
            parts.add_text(event["text"])
        elif event["type"] == "region_close" and event["field"] == "tool_calls":
            for call in event["value"] if isinstance(event["value"], list) else [event["value"]]:
                parts.add_call(str(call["function"]["name"]), call["function"].get("arguments"))
