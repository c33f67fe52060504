"""A reply as a series of blocks, which is how Anthropic's messages and OpenAI's responses both see it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from hicache.engine.output import Result

Kind = Literal["reasoning", "text", "call"]
Change = Literal["open", "add", "close"]


@dataclass
class Block:
    index: int
    kind: Kind
    call_id: str = ""
    name: str = ""
    text: str = ""  # for a call, its arguments


class Blocks:
    def __init__(self) -> None:
        self.all: list[Block] = []

    def changes(self, piece: Result) -> Iterator[tuple[Change, Block, str]]:
        """Each comes with the text that it adds, and is yielded once its block shows it."""
        yield from self._write("reasoning", piece.reasoning)
        for call in piece.tool_calls:
            if not call.id:
                yield from self._write("call", call.arguments)
        yield from self._write("text", piece.text)
        for call in piece.tool_calls:
            if call.id:
                yield from self._open("call", call.id, call.name)
                yield from self._write("call", call.arguments)
        if piece.finish_reason:
            yield from self._open("text") if not self.all else ()  # clients expect at least one
            yield "close", self.all[-1], ""

    def _write(self, kind: Kind, text: str) -> Iterator[tuple[Change, Block, str]]:
        if not text:
            return
        if not self.all or self.all[-1].kind != kind:
            yield from self._open(kind)
        self.all[-1].text += text
        yield "add", self.all[-1], text

    def _open(self, kind: Kind, call_id: str = "", name: str = "") -> Iterator[tuple[Change, Block, str]]:
        if self.all:
            yield "close", self.all[-1], ""
        self.all.append(Block(len(self.all), kind, call_id, name))
        yield "open", self.all[-1], ""
