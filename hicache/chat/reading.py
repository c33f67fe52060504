"""Tools for parsing a reply while it is still being written.

A parser is a generator that reads as if the whole text were there, and yields whenever it needs more.
"""

import json
import secrets
import string
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from hicache.chat.conversation import Schema, ToolCall

Value = TypeVar("Value")
Reading = Generator[None, None, Value]
Emit = Callable[[str], None]


class Reader:
    def __init__(self) -> None:
        self.text = ""
        self.has_ended = False
        self.at = 0
        self.emitted_to = 0  # where the text that `until` last passed on ends

    def until(self, *markers: str, emit: Emit, trim: bool = False) -> Reading[str | None]:
        """Pass on the text up to a marker, and return that. `trim` drops the white space before it."""
        while True:
            found = [(place, marker) for marker in markers if (place := self.text.find(marker, self.at)) >= 0]
            end, marker = min(found, default=(len(self.text), None))
            is_last = marker or self.has_ended
            run = self.text[self.at : end if is_last else end - overlap(self.text[self.at :], markers)]
            run = run.rstrip() if trim and (marker or not is_last) else run
            emit(run)
            self.emitted_to = self.at = self.at + len(run)
            if is_last:
                self.at = end + len(marker or "")
                return marker
            yield

    def collect(self, *markers: str) -> Reading[tuple[str, str | None]]:
        """The text up to a marker, and the marker."""
        runs: list[str] = []
        marker = yield from self.until(*markers, emit=runs.append)
        return "".join(runs), marker

    def peek(self, *markers: str) -> Reading[str | None]:
        """The marker that comes next after any white space, if one does."""
        while True:
            rest = self.text[self.at :].lstrip()
            if marker := next((marker for marker in markers if rest.startswith(marker)), None):
                return marker
            if self.has_ended or not any(marker.startswith(rest) for marker in markers):
                return None
            yield

    def accept(self, *markers: str) -> Reading[str | None]:
        """Like `peek`, but moves past the marker."""
        if marker := (yield from self.peek(*markers)):
            self.at = self.text.index(marker, self.at) + len(marker)
        return marker

    def skip_space(self) -> Reading[None]:
        while True:
            self.at = len(self.text) - len(self.text[self.at :].lstrip())
            if self.at < len(self.text) or self.has_ended:
                return
            yield

    def json_text(self, emit: Emit) -> Reading[None]:
        """Pass on one JSON value. A broken one ends at the first `<` outside a string, where a marker starts."""
        yield from self.skip_space()
        depth, in_string, is_escaped, is_whole = 0, False, False, False
        while True:
            start = self.at
            while self.at < len(self.text) and not is_whole:
                char = self.text[self.at]
                if in_string:
                    in_string, is_escaped = is_escaped or char != '"', char == "\\" and not is_escaped
                elif char == "<" or (not depth and char in ",]} \n"):
                    is_whole = True
                    break
                else:
                    in_string, depth = char == '"', depth + (char in "[{") - (char in "]}")
                self.at += 1
                is_whole = not depth and not in_string and char in '"]}'
            emit(self.text[start : self.at])
            if is_whole or self.has_ended:
                return
            yield

    def json(self) -> Reading[Any]:
        """The next value; its text, if that is not JSON."""
        runs: list[str] = []
        yield from self.json_text(runs.append)
        return loads_or_text("".join(runs))


@dataclass
class Parts:
    """What has been parsed and not yet taken."""

    functions: Mapping[str, Schema]
    follows_grammar: bool
    content: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    call_count: int = 0
    is_reasoning: bool = False

    def add_text(self, text: str) -> None:
        if self.is_reasoning:
            self.reasoning += text
        else:
            self.content += text

    def begin_call(self, name: str) -> None:
        call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
        self.calls.append(ToolCall(self.call_count, call_id, name, ""))
        self.call_count += 1

    def add_arguments(self, text: str) -> None:
        if text:
            self.calls.append(ToolCall(self.call_count - 1, "", "", text))

    def add_call(self, name: str, arguments: Any) -> None:
        self.begin_call(name)
        self.add_arguments(arguments if isinstance(arguments, str) else json.dumps(arguments or {}, ensure_ascii=False))

    def take(self) -> tuple[str, str, list[ToolCall]]:
        taken = self.content, self.reasoning, join_calls(self.calls)
        self.content, self.reasoning, self.calls = "", "", []
        return taken


class ReplyParser:
    def __init__(
        self,
        read: Callable[[Reader, Parts], Reading[None]],
        functions: Mapping[str, Schema],
        follows_grammar: bool = False,
    ) -> None:
        self.parts = Parts(functions, follows_grammar)
        self._reader = Reader()
        self._reading = read(self._reader, self.parts)

    def push(self, text: str, is_last: bool) -> tuple[str, str, list[ToolCall]]:
        """The content, the reasoning and the pieces of calls that are now certain."""
        self._reader.text += text
        self._reader.has_ended = is_last
        next(self._reading, None)
        return self.parts.take()


def join_calls(pieces: list[ToolCall]) -> list[ToolCall]:
    by_index: dict[int, list[ToolCall]] = {}
    for piece in pieces:
        by_index.setdefault(piece.index, []).append(piece)
    return [
        ToolCall(index, own[0].id, own[0].name, "".join(piece.arguments for piece in own))
        for index, own in by_index.items()
    ]


def overlap(text: str, markers: tuple[str, ...] | list[str]) -> int:
    """How many of the text's last characters could be the start of a marker."""
    starts = range(max(len(text) - max(map(len, markers), default=0), 0), len(text))
    return next((len(text) - at for at in starts if any(marker.startswith(text[at:]) for marker in markers)), 0)


def loads_or_text(text: str) -> Any:
    try:
        return json.loads(text, parse_constant=str)
    except (ValueError, RecursionError):
        return text
