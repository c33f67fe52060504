"""/v1/responses."""

import time
import uuid
from collections.abc import Iterator
from itertools import count
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from hicache.api.blocks import Block, Blocks, Change
from hicache.api.bodies import check_effort
from hicache.api.http import Json, engine_of, error_body, read_body
from hicache.api.openai.response_body import ResponseBody
from hicache.api.replies import Usage, Writer, named_event, respond
from hicache.engine.output import Result
from hicache.errors import HicacheError

_ECHOED = {"instructions", "tools", "tool_choice", "parallel_tool_calls", "temperature", "top_p"}
_PART_TYPES = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class _Writer(Writer):
    def __init__(self, body: ResponseBody, model: str) -> None:
        self._id, self._numbers = uuid.uuid4().hex, count()
        self._header = {"id": f"resp_{self._id}", "object": "response", "created_at": int(time.time()), "model": model}
        self._header |= body.model_dump(include=_ECHOED) | {"max_output_tokens": body.max_tokens, "store": False}
        self._blocks, self._usage = Blocks(), Usage()
        self._status = "in_progress"

    def whole(self, pieces: list[Result]) -> Json:
        for piece in pieces:
            self._note(piece)
            list(self._blocks.changes(piece))
        return self._response()

    def events(self, piece: Result) -> str:
        kinds = () if self._usage.prompt_tokens else ("created", "in_progress")
        opening = "".join(self._event(kind, response=self._response()) for kind in kinds)
        self._note(piece)
        return opening + "".join(one for change in self._blocks.changes(piece) for one in self._block_events(*change))

    def last_events(self) -> str:
        return self._event(self._status, response=self._response())

    def error_events(self, error: HicacheError) -> str:
        fields = error_body(error)[1]["error"]
        return named_event("error", **fields | {"type": "error"}, error=fields, sequence_number=next(self._numbers))

    def _note(self, piece: Result) -> None:
        self._usage.add(piece)
        if piece.finish_reason:
            self._status = "incomplete" if piece.finish_reason == "length" else "completed"

    def _block_events(self, change: Change, block: Block, text: str) -> Iterator[str]:
        is_call, kind = block.kind == "call", _PART_TYPES[block.kind]
        place: Json = {"item_id": self._item_id(block), "output_index": block.index}
        place |= {} if is_call else {"content_index": 0}
        if change == "open":
            yield self._event("output_item.added", output_index=block.index, item=self._item(block, is_open=True))
            yield "" if is_call else self._event("content_part.added", **place, part=_part(block))
        elif change == "add":
            yield self._event(f"{kind}.delta", **place, delta=text, logprobs=[])
        else:
            whole: Json = (
                {"name": block.name, "arguments": block.text} if is_call else {"text": block.text, "logprobs": []}
            )
            yield self._event(f"{kind}.done", **place, **whole)
            yield "" if is_call else self._event("content_part.done", **place, part=_part(block))
            yield self._event("output_item.done", output_index=block.index, item=self._item(block))

    def _event(self, kind: str, **fields: Any) -> str:
        return named_event(f"response.{kind}", sequence_number=next(self._numbers), **fields)

    def _item_id(self, block: Block) -> str:
        return f"{block.kind}_{self._id}_{block.index}"

    def _item(self, block: Block, is_open: bool = False) -> Json:
        is_cut = self._status == "incomplete" and block is self._blocks.all[-1]
        item = {
            "id": self._item_id(block),
            "status": "in_progress" if is_open else "incomplete" if is_cut else "completed",
        }
        if block.kind == "call":
            return item | {
                "type": "function_call",
                "call_id": block.call_id,
                "name": block.name,
                "arguments": block.text,
            }
        fields: Json = (
            {"type": "message", "role": "assistant"} if block.kind == "text" else {"type": "reasoning", "summary": []}
        )
        return item | fields | {"content": [] if is_open else [_part(block)]}

    def _response(self) -> Json:
        usage = self._usage
        counts = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": usage.hits,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        return self._header | {
            "status": self._status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if self._status == "incomplete" else None,
            "output": list(map(self._item, self._blocks.all)),
            "usage": counts if usage.prompt_tokens else None,
        }


def _part(block: Block) -> Json:
    return {"type": _PART_TYPES[block.kind], "text": block.text} | ({"annotations": []} if block.kind == "text" else {})


async def responses(request: Request) -> Response:
    body, engine = await read_body(request, ResponseBody), engine_of(request)
    check_effort(request, body.reasoning.effort)
    params = body.params(json_schema=body.text.format.to_schema())
    reply = await engine.submit([body.chat()], params, **body.cache_options(request))
    return await respond(request, reply, _Writer(body, body.model or engine.core.model_name), body.stream)
