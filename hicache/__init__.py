"""A tiered KV-cache inference engine."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hicache.chat.conversation import Chat
from hicache.errors import ConfigError, EngineError, HicacheError, OverloadedError, RequestError
from hicache.sampler.params import SamplingParams

if TYPE_CHECKING:
    from hicache.engine.asynchronous import AsyncEngine
    from hicache.engine.blocking import Engine
    from hicache.engine.output import Result

__all__ = [
    "AsyncEngine",
    "Chat",
    "ConfigError",
    "Engine",
    "EngineError",
    "HicacheError",
    "OverloadedError",
    "RequestError",
    "Result",
    "SamplingParams",
]

# These import torch, which `hicache --help` should not wait for.
_LAZY_MODULES = {"AsyncEngine": "asynchronous", "Engine": "blocking", "Result": "output"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'hicache' has no attribute {name!r}")
    return getattr(import_module(f"hicache.engine.{_LAZY_MODULES[name]}"), name)
