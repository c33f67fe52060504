"""The weights and the adapters that are served, and the namespaces that follow from their content."""

import json
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from hicache.engine.loop import StepLoop
from hicache.engine.request import CacheOptions
from hicache.engine.scheduler import Scheduler
from hicache.engine.weights import Adapter, Update, Weights
from hicache.errors import ConfigError, EngineClosedError, RequestError
from hicache.radix.keys import Namespace
from hicache.tiers.control import Task, Value

_REMEMBERED_IDENTITIES = 256


class Binding(NamedTuple):
    namespace: Namespace
    adapter: int | None  # a slot


@dataclass(frozen=True)
class _Loaded:
    slot: int
    digest: str


class Variants:
    """Changes are checked one at a time on the worker, and made on the engine's thread."""

    def __init__(self, weights: Weights, settings: list[Any], loop: StepLoop, worker: Executor) -> None:
        """`settings` is all else that shapes the KV."""
        self._weights: Weights | None = weights
        self._loop, self._worker, self._digest = loop, worker, weights.digest
        self._settings = json.dumps(settings, sort_keys=True)
        self._adapters: dict[str, _Loaded] = {}
        self._free_slots = list(range(weights.slots))
        self._earlier_identities: deque[str] = deque(maxlen=_REMEMBERED_IDENTITIES)

    @property
    def weights(self) -> Weights:
        if not self._weights:
            raise EngineClosedError("the engine has been shut down")
        return self._weights

    def close(self) -> None:
        """Gives the weights back, whoever still holds the engine."""
        self._weights = None

    @property
    def adapter_names(self) -> list[str]:
        return list(self._adapters)

    def bind(self, options: CacheOptions) -> Binding:
        """It holds for a sequence that is added in the same turn of the engine's thread."""
        # A mistyped keyword would put a request in another's cache.
        if unknown := options.keys() - CacheOptions.__annotations__.keys():
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        loaded = self._loaded(name) if (name := options.get("adapter")) else None
        return Binding(_namespace(self._identity(loaded), options), loaded.slot if loaded else None)

    def namespaces(self, options: CacheOptions) -> list[Namespace]:
        """A tenant's and salt's, under every set of weights and adapter that this engine remembers serving."""
        identities = dict.fromkeys([*self._identities(), *list(self._earlier_identities)])
        return [_namespace(identity, options) for identity in identities]

    def load_adapter(self, name: str, source: str) -> Future[None]:
        """Requests that have started under an adapter of the same name finish with that one."""

        def load() -> None:
            self._loop.run(partial(self._replace, name, self.weights.load_adapter(source))).result()

        return self._change(load)

    def unload_adapter(self, name: str) -> Future[None]:
        """Ends when the requests that use it have."""
        return self._loop.run(partial(self._replace, name, None))

    def update(self, read: Callable[[], Mapping[str, torch.Tensor]], complete: bool) -> Future[str]:
        """Requests submitted before it finish on the old weights, and later ones wait. Returns the new digest."""

        def check_and_apply() -> str:
            update = self.weights.check_update(read(), complete)
            return self._loop.call(lambda _: self._apply(update), alone=True).result()

        return self._change(check_and_apply)

    def _change(self, work: Callable[[], Value]) -> Future[Value]:
        self._loop.raise_if_stopped()  # the worker would never start it
        return self._worker.submit(work)

    def _apply(self, update: Update) -> str:
        self._earlier_identities.extend(self._identities())
        self._digest = self.weights.apply(update)
        return self._digest

    def _replace(self, name: str, adapter: Adapter | None, scheduler: Scheduler) -> Task[None]:
        old = self._adapters.get(name) if adapter else self._loaded(name)
        if not adapter:
            del self._adapters[name]
        elif not self._free_slots:
            raise ConfigError(f"{self.weights.slots} adapters are loaded, which is the most; unload one first")
        else:
            self.weights.put_adapter(self._free_slots[0], adapter)
            self._adapters[name] = _Loaded(self._free_slots.pop(0), adapter.digest)
        if old:
            self._earlier_identities.append(self._identity(old))
            while any(sequence.adapter == old.slot for sequence in (*scheduler.running, *scheduler.waiting)):
                yield
            self.weights.clear_adapter(old.slot)
            self._free_slots.append(old.slot)

    def _loaded(self, name: str) -> _Loaded:
        if not (loaded := self._adapters.get(name)):
            raise RequestError(f"no adapter named {name[:200]!r} is loaded", "model", "model_not_found")
        return loaded

    def _identities(self) -> list[str]:
        return [self._identity(loaded) for loaded in (None, *list(self._adapters.values()))]

    def _identity(self, adapter: _Loaded | None) -> str:
        return f"{self._digest} {adapter.digest if adapter else ''} {self._settings}"


def _namespace(identity: str, options: CacheOptions) -> Namespace:
    return Namespace.derive(identity, options.get("tenant") or "", options.get("cache_salt") or "")
