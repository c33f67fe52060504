"""`Engine`, for ordinary Python programs."""

import os
from collections.abc import Generator, Sequence
from queue import SimpleQueue
from typing import Any, Self, Unpack

from hicache.config import Config
from hicache.engine.core import Core
from hicache.engine.output import Result
from hicache.engine.request import CacheOptions, Prompt, Request
from hicache.engine.steering import Lookup, Purged, Steering, Warmed
from hicache.engine.tokenizer import Message
from hicache.errors import HicacheError
from hicache.sampler.params import SamplingParams


class Engine:
    """Takes every flag of `hicache serve` as a keyword. Safe to share between threads."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._core = Core(Config.from_options(model=os.fspath(model), **options))
        self._steering = Steering(self._core)

    def generate(
        self, prompts: str | Sequence[Prompt], params: SamplingParams | None = None, **options: Unpack[CacheOptions]
    ) -> list[Result]:
        """Run the prompts together. Each is text, token ids or a conversation."""
        replies = [_Reply(self._core, request) for request in self._core.prepare_all(prompts, params, options)]
        try:
            return [Result.join(list(reply.pieces())) for reply in replies]
        finally:
            for reply in replies:
                reply.cancel()

    def chat(
        self, messages: Sequence[Message], params: SamplingParams | None = None, **options: Unpack[CacheOptions]
    ) -> Result:
        return self.generate([messages], params, **options)[0]

    def stream(
        self, prompt: Prompt, params: SamplingParams | None = None, **options: Unpack[CacheOptions]
    ) -> Generator[Result, None, None]:
        """Yield the reply piece by piece. Closing the iterator cancels the request."""
        yield from _Reply(self._core, self._core.prepare(prompt, params, options)).pieces()

    def warm(self, prompt: Prompt, *, pin_seconds: float | None = None, **options: Unpack[CacheOptions]) -> Warmed:
        """Compute a prompt and wait until it is stored."""
        return self._steering.warm(prompt, pin_seconds, options).result()

    def lookup(self, prompt: Prompt, **options: Unpack[CacheOptions]) -> Lookup:
        """What a prompt would hit, and why not more."""
        return self._steering.lookup(prompt, options).result()

    def purge(self, prompt: Prompt | None = None, *, all: bool = False, **options: Unpack[CacheOptions]) -> Purged:
        """Remove a prefix and all that continues it; or, with `all`, the salt's or else the tenant's whole cache."""
        return self._steering.purge(prompt, all, options).result()

    def clear_storage(self) -> int:
        """Delete every stored page in the directory; returns how many."""
        return self._steering.clear_storage().result()

    def flush_cache(self) -> None:
        """Empty the memory tiers into storage, and wait for the writes."""
        self._steering.flush().result()

    def cache_stats(self) -> dict[str, Any]:
        return self._core.loop.stats()

    @property
    def max_model_len(self) -> int:
        return self._core.context_tokens

    def close(self) -> None:
        """Write back what only memory holds, and stop."""
        self._core.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Reply:
    def __init__(self, core: Core, request: Request) -> None:
        self._loop = core.loop
        self._queue: SimpleQueue[Result | HicacheError] = SimpleQueue()
        self._sequence = core.submit(request, self._queue.put)
        self._finished = False

    def pieces(self) -> Generator[Result, None, None]:
        try:
            while not self._finished:
                piece = self._queue.get()
                if isinstance(piece, HicacheError):
                    raise piece
                self._finished = bool(piece.finish_reason)
                yield piece
        finally:
            self.cancel()

    def cancel(self) -> None:
        if not self._finished:
            self._loop.cancel(self._sequence)
