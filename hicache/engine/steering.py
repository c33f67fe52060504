"""Warming, explaining and purging prompts. Each call tokenises, and returns a future for the rest."""

from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

from hicache.engine.core import Core
from hicache.engine.request import CacheOptions, Prompt, Request
from hicache.engine.scheduler import Scheduler
from hicache.engine.sequence import Sampling, Sequence
from hicache.engine.single import SingleSample, draw_once
from hicache.errors import RequestError
from hicache.tiers.cache import Caching
from hicache.tiers.control import MissReason, Scope, Task
from hicache.tiers.restore import Hits
from hicache.tiers.snapshots.control import control_of

MAX_PIN_SECONDS = 10 * 365 * 86400

_EXCERPT_TOKENS = 16


@dataclass(frozen=True)
class Warmed:
    prompt_tokens: int
    cached_tokens: int  # before the call
    cached_tokens_by_tier: dict[str, int]
    stored_tokens: int  # in storage, after it
    pinned_tokens: int


@dataclass(frozen=True)
class Miss:
    reason: MissReason
    token_index: int  # the first token that is not cached; in storage, the first of its page
    text_before: str  # both from the caller's own prompt
    text_after: str


@dataclass(frozen=True)
class Lookup:
    prompt_tokens: int
    cached_tokens: int
    cached_tokens_by_tier: dict[str, int]
    miss: Miss | None


@dataclass(frozen=True)
class Purged:
    removed_tokens_by_tier: dict[str, int]
    uncached_requests: int  # open requests that will now finish without the cache


class Steering:
    def __init__(self, core: Core) -> None:
        self._core = core

    def warm(self, prompt: Prompt, pin_seconds: float | None, options: CacheOptions) -> Future[Warmed]:
        if pin_seconds is not None and not 0 < pin_seconds <= MAX_PIN_SECONDS:
            raise RequestError(f"pin_seconds must be above 0 and at most {MAX_PIN_SECONDS}", "pin_seconds")
        return self._core.loop.run(partial(self._warm, self._core.intake.prepare(prompt, None, options), pin_seconds))

    def lookup(self, prompt: Prompt, options: CacheOptions) -> Future[Lookup]:
        return self._core.loop.run(partial(self._lookup, self._core.intake.prepare(prompt, None, options)))

    def purge(self, prompt: Prompt | None, everything: bool, options: CacheOptions) -> Future[Purged]:
        if (prompt is not None) == everything:
            raise RequestError("give either a prefix to purge, or all: true")
        core, prefix = self._core, []
        if prompt is not None:
            tokens, page_size = core.intake.tokenize(prompt, options, as_prefix=True), core.config.cache.page_size
            # Storage knows whole pages only, so this errs towards purging more.
            if not (prefix := tokens[: len(tokens) // page_size * page_size]):
                raise RequestError(f"a prefix to purge must be longer than a page of {page_size} tokens", "prompt")
        core.namespace(options)  # refuses bad options here, rather than on the engine's thread
        core.tokenizer.turns.clear()
        return core.loop.run(partial(self._purge, prefix, options))

    def flush(self) -> Future[None]:
        return self._core.loop.run(lambda scheduler: control_of(scheduler.cache).flush())

    def clear_storage(self) -> Future[int]:
        return self._core.loop.run(lambda scheduler: control_of(scheduler.cache).clear_storage())

    def _lookup(self, request: Request, scheduler: Scheduler) -> Task[Lookup]:
        found = yield from control_of(scheduler.cache).lookup(self._core.namespace(request.options), request.tokens)
        at, excerpt = found.hits.total, self._core.tokenizer.excerpt
        before, after = request.tokens[max(at - _EXCERPT_TOKENS, 0) : at], request.tokens[at : at + _EXCERPT_TOKENS]
        miss = Miss(found.reason, at, excerpt(before), excerpt(after)) if found.reason else None
        return Lookup(len(request.tokens), at, vars(found.hits), miss)

    def _warm(self, request: Request, pin_seconds: float | None, scheduler: Scheduler) -> Task[Warmed]:
        control, tokens, in_storage = control_of(scheduler.cache), request.tokens, request.caching is Caching.STORAGE
        if pin_seconds and not request.caching:
            raise RequestError("a pin needs the prefix cache", "pin_seconds")
        if pin_seconds:
            control.check_pin(len(tokens), in_storage)
        namespace, adapter = self._core.variants.bind(request.options)
        caching = Caching.WARM if in_storage else request.caching
        sequence = Sequence(list(tokens), Sampling(len(tokens) + 1), namespace, SingleSample(), caching, adapter)
        yield from draw_once(scheduler, [sequence])
        assert sequence.hits is not None
        stored = yield from control.count_stored(namespace, tokens)
        pinned = (yield from control.pin(namespace, tokens, pin_seconds, in_storage)) if pin_seconds else 0
        return Warmed(len(tokens), sequence.hits.total, dict(vars(sequence.hits)), stored, pinned)

    def _purge(self, prefix: list[int], options: CacheOptions, scheduler: Scheduler) -> Task[Purged]:
        namespaces, whole_tenant = self._core.variants.namespaces(options), not prefix and not options.get("cache_salt")
        removed, uncached_requests = Hits(), 0
        for namespace in namespaces[: 1 if whole_tenant else None]:
            scope = Scope(namespace, whole_tenant, prefix)
            uncached_requests += scheduler.stop_caching(scope)
            removed += yield from control_of(scheduler.cache).purge(scope)
        return Purged(vars(removed), uncached_requests)
