"""`Engine`, for ordinary Python programs."""

import os
from collections.abc import Generator, Sequence
from queue import SimpleQueue
from typing import Any, Self

from hicache.config import Config
from hicache.engine.core import Core, Prompt, Request
from hicache.engine.output import Result
from hicache.engine.tokenizer import Message
from hicache.errors import HicacheError
from hicache.sampler.params import SamplingParams


class Engine:
    """Takes every flag of `hicache serve` as a keyword. Safe to share between threads."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._core = Core(Config.from_options(model=os.fspath(model), **options))

    def generate(
        self, prompts: str | Sequence[Prompt], params: SamplingParams | None = None, *, cache_salt: str | None = None
    ) -> list[Result]:
        """Run the prompts together. Each is text, token ids or a conversation."""
        replies = [_Reply(self._core, request) for request in self._core.prepare_all(prompts, params, cache_salt)]
        try:
            return [Result.join(list(reply.pieces())) for reply in replies]
        finally:
            for reply in replies:
                reply.cancel()

    def chat(
        self, messages: Sequence[Message], params: SamplingParams | None = None, *, cache_salt: str | None = None
    ) -> Result:
        return self.generate([messages], params, cache_salt=cache_salt)[0]

    def stream(
        self, prompt: Prompt, params: SamplingParams | None = None, *, cache_salt: str | None = None
    ) -> Generator[Result, None, None]:
        """Yield the reply piece by piece. Closing the iterator cancels the request."""
        yield from _Reply(self._core, self._core.prepare(prompt, params, cache_salt)).pieces()

    def flush_cache(self) -> None:
        """Empty the memory tiers into storage, and wait for the writes."""
        self._core.loop.flush().result()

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
