"""What a caller asks for, before and after tokenising."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, TypedDict

from hicache.chat.conversation import Chat, Message
from hicache.chat.reading import ReplyParser
from hicache.engine.sequence import Readout, Sampling
from hicache.radix.keys import Namespace
from hicache.sampler.params import SamplingParams
from hicache.sampler.rules import Rule
from hicache.tiers.cache import Caching

Prompt = str | Sequence[int] | Sequence[Message] | Chat  # text, token ids or a conversation
Pooling = Literal["last", "mean"]


class CacheOptions(TypedDict, total=False):
    tenant: str | None  # each tenant has a cache of its own
    cache_salt: str | None  # and so has each salt within a tenant
    adapter: str | None  # and each adapter, by the name that it was loaded under
    cache_storage: bool  # False keeps the request's pages in memory


@dataclass(frozen=True)
class Request:
    """A prompt that has been tokenised and checked, with all that is slow to prepare for its reply."""

    tokens: list[int]
    params: SamplingParams
    options: CacheOptions
    namespace: Namespace  # as it was at first: an update of the weights may come before the request starts
    caching: Caching
    sampling: Sampling
    rules: Sequence[Rule] = ()  # each choice takes forks of them
    continues_text: bool = True  # otherwise the reply is a message of its own
    hidden_tokens: frozenset[int] = frozenset()  # they add nothing to the text
    new_parser: Callable[[], ReplyParser] | None = None
    pooling: Pooling | None = None

    def new_readout(self) -> Readout | None:
        length, params = len(self.tokens), self.params
        if self.pooling:
            return Readout(0 if self.pooling == "mean" else length - 1, length)
        if params.prompt_logprobs is None:
            return None
        return Readout(min(params.prompt_logprobs_start, length) - 1, length - 1, params.prompt_logprobs)
