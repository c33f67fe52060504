"""`Engine`, for ordinary Python programs."""

import os
from collections.abc import Generator, Sequence
from queue import SimpleQueue
from typing import Any, Self, Unpack

from hicache.chat.conversation import Chat, Message
from hicache.config import Config
from hicache.engine.core import Core, WeightSource
from hicache.engine.output import Result
from hicache.engine.reply import Reply, join_choices
from hicache.engine.request import CacheOptions, Pooling, Prompt, Request
from hicache.engine.steering import Lookup, Purged, Steering, Warmed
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
        """Run the prompts together. Each is text, token ids or a conversation, and gets `n` results."""
        return join_choices(self._pieces(self._core.intake.prepare_all(prompts, params, options)))

    def chat(
        self, messages: Sequence[Message] | Chat, params: SamplingParams | None = None, **options: Unpack[CacheOptions]
    ) -> Result:
        return self.generate([messages], params, **options)[0]

    def stream(
        self, prompt: Prompt, params: SamplingParams | None = None, **options: Unpack[CacheOptions]
    ) -> Generator[Result, None, None]:
        """Yield the reply piece by piece. Closing the iterator cancels the request."""
        yield from self._pieces([self._core.intake.prepare(prompt, params, options)])

    def embed(
        self, prompts: str | Sequence[Prompt], *, pooling: Pooling = "last", **options: Unpack[CacheOptions]
    ) -> list[Result]:
        """Each result's `embedding` is pooled from the decoder's final states."""
        return join_choices(self._pieces(self._core.intake.prepare_embeddings(prompts, pooling, options)))

    def load_adapter(self, name: str, source: str | os.PathLike[str]) -> None:
        """Serve a LoRA adapter, from PEFT's folder or a hub id, to requests with `adapter=name`."""
        self._core.variants.load_adapter(name, os.fspath(source)).result()

    def unload_adapter(self, name: str) -> None:
        self._core.variants.unload_adapter(name).result()

    def update_weights(self, source: WeightSource, **options: Any) -> str:
        """Replace the weights with a checkpoint's, or some of them with tensors. Returns their digest."""
        return self._core.update_weights(source, **options).result()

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

    def _pieces(self, requests: list[Request]) -> Generator[Result, None, None]:
        queue: SimpleQueue[Result | HicacheError] = SimpleQueue()
        reply = Reply(self._core, requests, queue.put)
        try:
            while reply.open_choices:
                yield reply.receive(queue.get())
        finally:
            reply.cancel()
