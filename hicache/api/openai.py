"""OpenAI's chat, completions and models routes."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from hicache.api.http import (
    EventStream,
    engine_of,
    error_body,
    event,
    pieces_or_pauses,
    read_body,
    unless_client_leaves,
)
from hicache.api.openai_requests import ChatRequest, CompletionRequest
from hicache.engine.asynchronous import AsyncReply
from hicache.engine.core import Core
from hicache.engine.output import Result
from hicache.errors import HicacheError

Json = dict[str, Any]

_STARTED = int(time.time())


class _Format(ABC):
    """Writes one reply in a route's own shape."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, core: Core) -> None:
        self._token_bytes = core.tokenizer.token_bytes
        self._header = {"id": self.id_prefix + uuid.uuid4().hex, "created": int(time.time()), "model": core.model_name}

    def whole(self, result: Result) -> Json:
        choice = self._choice(result, streamed=False)
        return self._header | {
            "object": self.whole_object,
            "choices": [choice],
            "usage": _usage(result, len(result.token_ids)),
        }

    async def events(self, reply: AsyncReply, usage_apart: bool) -> AsyncIterator[str]:
        """Usage comes in a chunk of its own if that was asked for, and otherwise with the last token."""
        header, completion_tokens = self._header | {"object": self.chunk_object}, 0
        try:
            async for piece in pieces_or_pauses(reply):
                if piece is None:
                    yield ": keep-alive\n\n"
                    continue
                completion_tokens += len(piece.token_ids)
                chunk = header | {"choices": [self._choice(piece, streamed=True)]}
                if not piece.finish_reason:
                    yield event(chunk)
                elif usage_apart:
                    yield event(chunk) + event(header | {"choices": [], "usage": _usage(piece, completion_tokens)})
                else:
                    yield event(chunk | {"usage": _usage(piece, completion_tokens)})
        except HicacheError as error:
            yield event(error_body(error)[1])
        yield "data: [DONE]\n\n"

    def _choice(self, result: Result, streamed: bool) -> Json:
        logprobs = self._logprobs(result) if result.logprobs else None
        return {
            "index": 0,
            **self._text(result.text, streamed),
            "logprobs": logprobs,
            "finish_reason": result.finish_reason,
        }

    @abstractmethod
    def _text(self, text: str, streamed: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, result: Result) -> Json: ...


class _ChatFormat(_Format):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"
    _role_sent = False

    def _text(self, text: str, streamed: bool) -> Json:
        message = {"content": text} if self._role_sent else {"role": "assistant", "content": text}
        self._role_sent = True
        return {"delta" if streamed else "message": message}

    def _logprobs(self, result: Result) -> Json:
        content = [
            self._entry(sample.token, sample.logprob)
            | {"top_logprobs": [self._entry(*top) for top in sample.top_logprobs]}
            for sample in result.logprobs
        ]
        return {"content": content}

    def _entry(self, token: int, logprob: float | None) -> Json:
        data = self._token_bytes(token)
        return {"token": _token_text(data), "logprob": logprob, "bytes": list(data)}


class _CompletionFormat(_Format):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"
    _offset_chars = 0

    def _text(self, text: str, streamed: bool) -> Json:
        return {"text": text}

    def _logprobs(self, result: Result) -> Json:
        tokens = [self._token_bytes(sample.token) for sample in result.logprobs]
        offsets = []
        for data in tokens:
            offsets.append(self._offset_chars)
            self._offset_chars += sum(byte & 0xC0 != 0x80 for byte in data)  # bytes that start a character
        return {
            "tokens": list(map(_token_text, tokens)),
            "token_logprobs": [sample.logprob for sample in result.logprobs],
            "top_logprobs": [
                {_token_text(self._token_bytes(token)): logprob for token, logprob in sample.top_logprobs}
                for sample in result.logprobs
            ],
            "text_offset": offsets,
        }


async def chat_completions(request: Request) -> Response:
    return await _respond(request, await read_body(request, ChatRequest), _ChatFormat)


async def completions(request: Request) -> Response:
    return await _respond(request, await read_body(request, CompletionRequest), _CompletionFormat)


async def models(request: Request) -> Response:
    core = engine_of(request).core
    card = {"id": core.model_name, "object": "model", "created": _STARTED, "owned_by": "hicache"}
    return JSONResponse({"object": "list", "data": [card | {"max_model_len": core.context_tokens}]})


async def _respond(request: Request, body: ChatRequest | CompletionRequest, make_format: type[_Format]) -> Response:
    engine = engine_of(request)
    reply = await engine.submit(*body.translate(), **body.cache_options(request))
    writer = make_format(engine.core)
    if body.stream:
        return EventStream(writer.events(reply, body.stream_options.include_usage), reply)
    return JSONResponse(writer.whole(await unless_client_leaves(request, reply.whole())))


def _usage(result: Result, completion_tokens: int) -> Json:
    hits = {"cached_tokens": result.cached_tokens, "cached_tokens_by_tier": result.cached_tokens_by_tier}
    return {
        "prompt_tokens": result.prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": result.prompt_tokens + completion_tokens,
        "prompt_tokens_details": hits,
    }


def _token_text(data: bytes) -> str:
    return data.decode(errors="backslashreplace")


ROUTES = [
    Route("/v1/chat/completions", chat_completions, methods=["POST"]),
    Route("/v1/completions", completions, methods=["POST"]),
    Route("/v1/models", models),
]
