"""Anthropic's routes."""

import asyncio
import uuid

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from hicache.api.anthropic.body import MessagesBody
from hicache.api.blocks import Block, Blocks, Change
from hicache.api.http import Json, anthropic_error_body, engine_of, json_response, read_body
from hicache.api.replies import Usage, Writer, event, named_event, respond
from hicache.chat.reading import loads_or_text
from hicache.engine.output import Result
from hicache.errors import HicacheError

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class _Writer(Writer):
    keep_alive = named_event("ping")

    def __init__(self, model: str, caches: bool) -> None:
        self._header = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": model}
        self._blocks, self._usage, self._caches = Blocks(), Usage(), caches
        self._ending: Json = {"stop_reason": None, "stop_sequence": None}

    def whole(self, pieces: list[Result]) -> Json:
        for piece in pieces:
            self._note(piece)
            list(self._blocks.changes(piece))
        return self._header | self._ending | {"content": list(map(_content, self._blocks.all)), "usage": self._counts()}

    def events(self, piece: Result) -> str:
        is_first, no_ending = not self._usage.prompt_tokens, self._ending
        self._note(piece)
        empty = self._header | no_ending | {"content": [], "usage": self._counts()} if is_first else None
        opening = named_event("message_start", message=empty) if empty else ""
        return opening + "".join(_block_event(*change) for change in self._blocks.changes(piece))

    def last_events(self) -> str:
        return named_event("message_delta", delta=self._ending, usage=self._counts()) + named_event("message_stop")

    def error_events(self, error: HicacheError) -> str:
        return f"event: error\n{event(anthropic_error_body(error)[1])}"

    def _note(self, piece: Result) -> None:
        self._usage.add(piece)
        if isinstance(piece.stop_reason, str):
            self._ending = {"stop_reason": "stop_sequence", "stop_sequence": piece.stop_reason}
        elif piece.finish_reason:
            self._ending = {"stop_reason": _STOP_REASONS[piece.finish_reason], "stop_sequence": None}

    def _counts(self) -> Json:
        """The three kinds of input add up to the prompt. All of it is cached but the last token, asked for or not."""
        read = self._usage.cached_tokens_by_tier.total()
        created = self._usage.prompt_tokens - read - 1 if self._caches else 0
        return {
            "input_tokens": self._usage.prompt_tokens - read - created,
            "cache_creation_input_tokens": created,
            "cache_read_input_tokens": read,
            "cached_tokens_by_tier": self._usage.cached_tokens_by_tier,
            "output_tokens": self._usage.completion_tokens,
        }


def _content(block: Block) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    arguments = loads_or_text(block.text)
    return {
        "type": "tool_use",
        "id": block.call_id,
        "name": block.name,
        "input": arguments if isinstance(arguments, dict) else {},
    }


def _block_event(change: Change, block: Block, text: str) -> str:
    if change == "open":
        return named_event("content_block_start", index=block.index, content_block=_content(block))
    if change == "close":
        return named_event("content_block_stop", index=block.index)
    kind, field = _DELTAS[block.kind]
    return named_event("content_block_delta", index=block.index, delta={"type": kind, field: text})


async def messages(request: Request) -> Response:
    body, engine = await read_body(request, MessagesBody), engine_of(request)
    reply = await engine.submit([body.chat()], body.sampling_params(), **body.cache_options(request))
    writer = _Writer(body.model or engine.core.model_name, bool(reply.requests[0].caching))
    return await respond(request, reply, writer, body.stream)


async def count_tokens(request: Request) -> Response:
    body, intake = await read_body(request, MessagesBody), engine_of(request).core.intake
    tokens = await asyncio.to_thread(intake.tokenize, body.chat(), body.cache_options(request))
    return json_response({"input_tokens": len(tokens)})


ROUTES = [
    Route("/v1/messages", messages, methods=["POST"]),
    Route("/v1/messages/count_tokens", count_tokens, methods=["POST"]),
]
