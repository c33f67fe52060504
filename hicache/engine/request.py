"""What a caller asks for, before and after tokenising."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypedDict

from hicache.engine.tokenizer import Message
from hicache.radix.keys import Namespace
from hicache.sampler.params import SamplingParams
from hicache.tiers.cache import Caching

Prompt = str | Sequence[int] | Sequence[Message]  # text, token ids or a conversation


class CacheOptions(TypedDict, total=False):
    tenant: str | None  # each tenant has a cache of its own
    cache_salt: str | None  # and so has each salt within a tenant
    cache_storage: bool  # False keeps the request's pages in memory


@dataclass(frozen=True)
class Request:
    """A prompt that has been tokenised and checked."""

    tokens: list[int]
    params: SamplingParams
    namespace: Namespace
    caching: Caching
    continues_text: bool  # otherwise the reply is a message of its own
