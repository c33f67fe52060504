"""A running engine: turns prompts into sequences, and hands them to the step loop."""

import operator
import secrets
import weakref
from collections.abc import Sequence as SequenceOf
from contextlib import ExitStack
from typing import Any

from hicache.config import Config
from hicache.engine.activity import Activity
from hicache.engine.assembly import assemble
from hicache.engine.model import ModelInfo
from hicache.engine.output import Detokenizer, ReplyWriter, Sink, StopFilter
from hicache.engine.request import CacheOptions, Prompt, Request
from hicache.engine.sequence import Sampling, Sequence
from hicache.engine.tokenizer import context_exceeded
from hicache.errors import RequestError
from hicache.radix.keys import Namespace
from hicache.sampler.params import SamplingParams
from hicache.tiers.cache import Caching


class Core:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.model_name = config.model.served_model_name or config.model.model
        self._model = ModelInfo.load(config.model)
        self.tokenizer = self._model.tokenizer
        with ExitStack() as cleanup:
            self.activity = Activity(config.scheduler.trace_file, config.cache.page_size, cleanup)
            assembly = assemble(config, self._model, cleanup)
            # Also runs at exit, so that write-back loses nothing in a program that never closes it.
            self.close = weakref.finalize(self, cleanup.pop_all().close)
        self.loop, self.context_tokens, self._identity = assembly.loop, assembly.context_tokens, assembly.identity

    def namespace(self, options: CacheOptions) -> Namespace:
        # A mistyped keyword would put a request in another's cache.
        if unknown := options.keys() - CacheOptions.__annotations__.keys():
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        return Namespace.derive(self._identity, options.get("tenant") or "", options.get("cache_salt") or "")

    def tokenize(self, prompt: Prompt, as_prefix: bool = False) -> list[int]:
        """`as_prefix` gives only the tokens that every continuation of the prompt starts with."""
        if isinstance(prompt, str):
            tokens = self.tokenizer.encode(prompt, self.context_tokens)
            return tokens[:-1] if as_prefix else tokens  # the last could merge with what follows
        if messages := _messages(prompt):
            return self.tokenizer.encode_chat(messages, self.context_tokens, start_reply=not as_prefix)
        tokens, vocab_size = _token_ids(prompt), self._model.spec.vocab_size
        if outside := [token for token in tokens if not 0 <= token < vocab_size]:
            raise RequestError(f"the token id {outside[0]} is outside the vocabulary of {vocab_size}", "prompt")
        return tokens

    def prepare(self, prompt: Prompt, params: SamplingParams | None, options: CacheOptions) -> Request:
        """Raises RequestError for a request that cannot be served."""
        if not (tokens := self.tokenize(prompt)):
            raise RequestError("the prompt is empty")
        if len(tokens) >= self.context_tokens:
            raise context_exceeded(len(tokens), self.context_tokens)
        if max(tokens) >= self._model.spec.vocab_size:
            raise RequestError(f"the tokenizer gave the id {max(tokens)}, which the model does not have", "prompt")
        caching = Caching.STORAGE if options.get("cache_storage", True) else Caching.MEMORY
        caching = Caching.OFF if self.config.cache.no_prefix_cache else caching
        return Request(tokens, params or SamplingParams(), self.namespace(options), caching, not _messages(prompt))

    def prepare_all(
        self, prompts: str | SequenceOf[Prompt], params: SamplingParams | None, options: CacheOptions
    ) -> list[Request]:
        return [self.prepare(one, params, options) for one in ([prompts] if isinstance(prompts, str) else prompts)]

    def submit(self, request: Request, sink: Sink) -> Sequence:
        """`sink` gets each piece of the reply, or an error, on the engine's thread."""
        sink = watch = self.activity.watch(request, sink)
        detokenizer = Detokenizer(self.tokenizer, request.tokens if request.continues_text else [])
        writer = ReplyWriter(detokenizer, StopFilter(request.params.stop), len(request.tokens), sink)
        sequence = Sequence(list(request.tokens), self._sampling(request), request.namespace, writer, request.caching)
        sequence.on_cancel = watch.cancel
        self.loop.submit(sequence)
        return sequence

    def _sampling(self, request: Request) -> Sampling:
        params = request.params
        chosen = self._model.sampling_defaults | params.model_dump(exclude_none=True)
        eos_tokens = frozenset() if params.ignore_eos else self._model.eos_tokens
        return Sampling(
            max_length=min(len(request.tokens) + (params.max_tokens or self.context_tokens), self.context_tokens),
            stop_tokens=eos_tokens.union(params.stop_token_ids),
            temperature=chosen["temperature"],
            top_k=max(chosen["top_k"], 0),
            top_p=chosen["top_p"],
            seed=secrets.randbits(64) if params.seed is None else params.seed,
            logprobs=params.logprobs,
        )


def _messages(prompt: Any) -> list[dict[str, Any]]:
    """Empty unless the prompt is a conversation."""
    return list(prompt) if isinstance(prompt, list | tuple) and all(isinstance(item, dict) for item in prompt) else []


def _token_ids(prompt: Any) -> list[int]:
    try:
        return list(map(operator.index, prompt))
    except TypeError:
        raise RequestError("a prompt is a string, a list of token ids or a list of messages", "prompt") from None
