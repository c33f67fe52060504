"""What every protocol needs of HTTP: bodies, errors, event streams and clients that leave."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, StreamingResponse
from starlette.types import Receive, Scope, Send

from hicache.engine.asynchronous import AsyncEngine, AsyncReply
from hicache.engine.output import Result
from hicache.errors import EngineClosedError, OverloadedError, RequestError, describe_invalid

KEEP_ALIVE_S = 5.0

_CLIENT_LEFT = 499

Body = TypeVar("Body", bound=BaseModel)
Value = TypeVar("Value")


def engine_of(request: Request) -> AsyncEngine:
    engine: AsyncEngine = request.app.state.engine
    return engine


async def read_body(request: Request, schema: type[Body]) -> Body:
    body, most_bytes = bytearray(), engine_of(request).core.config.server.max_body_size
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > most_bytes:
                raise HTTPException(413, f"the request body is larger than {most_bytes:,} bytes; see --max-body-size")
        return schema.model_validate_json(body.removeprefix(b"\xef\xbb\xbf"))
    except ClientDisconnect:
        raise HTTPException(_CLIENT_LEFT, "the client left") from None
    except ValidationError as error:
        raise RequestError(*describe_invalid(error)) from None


def error_body(error: Exception) -> tuple[int, dict[str, Any]]:
    """An HTTP status, and the error in OpenAI's shape."""
    status, message, param, code = 500, str(error), None, None
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, RequestError):
        status, param, code = 404 if error.code == "model_not_found" else 400, error.param, error.code
    elif isinstance(error, OverloadedError):
        status, code = 429, "rate_limit_exceeded"
    elif isinstance(error, EngineClosedError):
        status = 503
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


def error_response(_: Request, error: Exception) -> JSONResponse:
    status, body = error_body(error)
    return JSONResponse(body, status, {"Retry-After": "1"} if status == 429 else getattr(error, "headers", None))


async def unless_client_leaves(request: Request, work: Awaitable[Value]) -> Value:
    """Call once the body has been read: all that can then arrive is the disconnect."""
    task, leaving = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([task, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise HTTPException(_CLIENT_LEFT, "the client left")
        return task.result()
    finally:
        task.cancel()
        leaving.cancel()


async def pieces_or_pauses(reply: AsyncReply) -> AsyncIterator[Result | None]:
    """A reply's pieces, with a None whenever it is time for a keep-alive."""
    while True:
        try:
            async with asyncio.timeout(KEEP_ALIVE_S):
                piece = await anext(reply)
        except StopAsyncIteration:
            return
        except TimeoutError:
            piece = None
        yield piece


def event(data: dict[str, Any]) -> str:
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"


class EventStream(StreamingResponse):
    """Server-sent events that cancel their reply however the response ends."""

    def __init__(self, events: AsyncIterator[str], reply: AsyncReply) -> None:
        super().__init__(events, headers={"Cache-Control": "no-cache"}, media_type="text/event-stream")
        self._reply = reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            self._reply.cancel()
