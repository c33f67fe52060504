"""`AsyncEngine`, for asyncio programs and the server."""

import asyncio
import contextlib
import os
from collections.abc import AsyncGenerator, Sequence
from typing import Any, Self, Unpack

from hicache.config import Config
from hicache.engine.core import Core
from hicache.engine.output import Result
from hicache.engine.request import CacheOptions, Prompt, Request
from hicache.engine.steering import Lookup, Purged, Steering, Warmed
from hicache.engine.tokenizer import Message
from hicache.errors import HicacheError, OverloadedError
from hicache.sampler.params import SamplingParams


class AsyncReply:
    """A request that has been accepted. Iterate over its pieces, and cancel it if you stop early."""

    def __init__(self, core: Core, request: Request) -> None:
        self._step_loop = core.loop
        self._event_loop = asyncio.get_running_loop()
        self._queue: asyncio.Queue[Result | HicacheError] = asyncio.Queue()
        self._finished = False
        self._sequence = core.submit(request, self._deliver)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Result:
        if self._finished:
            raise StopAsyncIteration
        piece = await self._queue.get()
        self._finished = isinstance(piece, HicacheError) or bool(piece.finish_reason)
        if isinstance(piece, HicacheError):
            raise piece
        return piece

    async def whole(self) -> Result:
        try:
            return Result.join([piece async for piece in self])
        finally:
            self.cancel()

    def cancel(self) -> None:
        if not self._finished:
            self._finished = True
            self._step_loop.cancel(self._sequence)

    def _deliver(self, piece: Result | HicacheError) -> None:
        with contextlib.suppress(RuntimeError):  # the caller's event loop has closed
            self._event_loop.call_soon_threadsafe(self._queue.put_nowait, piece)


class AsyncEngine:
    """`Engine` with coroutines. The constructor blocks while the model loads."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self.core = Core(Config.from_options(model=os.fspath(model), **options))
        self._steering = Steering(self.core)
        self._closing: asyncio.Task[None] | None = None

    async def submit(
        self, prompt: Prompt, params: SamplingParams | None = None, **options: Unpack[CacheOptions]
    ) -> AsyncReply:
        """Raises OverloadedError if `max_queued_requests` are open."""
        request = await asyncio.to_thread(self.core.prepare, prompt, params, options)
        self._refuse_overload()
        return AsyncReply(self.core, request)

    async def generate(
        self, prompts: str | Sequence[Prompt], params: SamplingParams | None = None, **options: Unpack[CacheOptions]
    ) -> list[Result]:
        requests = await asyncio.to_thread(self.core.prepare_all, prompts, params, options)
        replies = [AsyncReply(self.core, request) for request in requests]
        try:
            return [await reply.whole() for reply in replies]
        finally:
            for reply in replies:
                reply.cancel()

    async def chat(
        self, messages: Sequence[Message], params: SamplingParams | None = None, **options: Unpack[CacheOptions]
    ) -> Result:
        return await (await self.submit(messages, params, **options)).whole()

    async def stream(
        self, prompt: Prompt, params: SamplingParams | None = None, **options: Unpack[CacheOptions]
    ) -> AsyncGenerator[Result, None]:
        reply = await self.submit(prompt, params, **options)
        try:
            async for piece in reply:
                yield piece
        finally:
            reply.cancel()

    async def warm(
        self, prompt: Prompt, *, pin_seconds: float | None = None, **options: Unpack[CacheOptions]
    ) -> Warmed:
        self._refuse_overload()
        return await asyncio.wrap_future(await asyncio.to_thread(self._steering.warm, prompt, pin_seconds, options))

    async def lookup(self, prompt: Prompt, **options: Unpack[CacheOptions]) -> Lookup:
        return await asyncio.wrap_future(await asyncio.to_thread(self._steering.lookup, prompt, options))

    async def purge(
        self, prompt: Prompt | None = None, *, all: bool = False, **options: Unpack[CacheOptions]
    ) -> Purged:
        return await asyncio.wrap_future(await asyncio.to_thread(self._steering.purge, prompt, all, options))

    async def clear_storage(self) -> int:
        return await asyncio.wrap_future(self._steering.clear_storage())

    async def flush_cache(self) -> None:
        await asyncio.wrap_future(self._steering.flush())

    def cache_stats(self) -> dict[str, Any]:
        return self.core.loop.stats()

    async def close(self) -> None:
        self._closing = self._closing or asyncio.create_task(asyncio.to_thread(self.core.close))
        await asyncio.shield(self._closing)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _refuse_overload(self) -> None:
        if (open_requests := self.core.loop.open_requests) >= self.core.config.scheduler.max_queued_requests:
            raise OverloadedError(f"{open_requests} requests are already open; try again shortly")
