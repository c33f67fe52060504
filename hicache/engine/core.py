"""A running engine: turns prompts into sequences, and hands them to the step loop."""

import operator
import secrets
import weakref
from collections.abc import Sequence as SequenceOf
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from hicache.config import Config
from hicache.engine.assembly import assemble
from hicache.engine.model import ModelInfo
from hicache.engine.output import Detokenizer, ReplyWriter, Sink, StopFilter
from hicache.engine.sequence import Sampling, Sequence
from hicache.engine.tokenizer import Message, context_exceeded
from hicache.errors import RequestError
from hicache.radix.keys import Namespace
from hicache.sampler.params import SamplingParams

Prompt = str | SequenceOf[int] | SequenceOf[Message]  # text, token ids or a conversation


@dataclass(frozen=True)
class Request:
    """A prompt that has been tokenised and checked."""

    tokens: list[int]
    params: SamplingParams
    namespace: Namespace
    continues_text: bool  # otherwise the reply is a message of its own


class Core:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.model_name = config.model.served_model_name or config.model.model
        self._model = ModelInfo.load(config.model)
        self.tokenizer = self._model.tokenizer
        with ExitStack() as cleanup:
            assembly = assemble(config, self._model, cleanup)
            # Also runs at exit, so that write-back loses nothing in a program that never closes it.
            self.close = weakref.finalize(self, cleanup.pop_all().close)
        self.loop, self.context_tokens, self._identity = assembly.loop, assembly.context_tokens, assembly.identity

    def prepare(self, prompt: Prompt, params: SamplingParams | None, cache_salt: str | None) -> Request:
        """Raises RequestError for a request that cannot be served."""
        messages = [item for item in prompt if isinstance(item, dict)] if isinstance(prompt, list | tuple) else []
        if isinstance(prompt, str):
            tokens = self.tokenizer.encode(prompt, self.context_tokens)
        elif messages and len(messages) == len(prompt):
            tokens = self.tokenizer.encode_chat(messages, self.context_tokens)
        else:
            tokens = _token_ids(prompt)
        if not tokens:
            raise RequestError("the prompt is empty")
        if len(tokens) >= self.context_tokens:
            raise context_exceeded(len(tokens), self.context_tokens)
        vocab_size = self._model.spec.vocab_size
        if outside := [token for token in (min(tokens), max(tokens)) if not 0 <= token < vocab_size]:
            raise RequestError(f"the token id {outside[0]} is outside the vocabulary of {vocab_size}", "prompt")
        namespace = Namespace.derive(self._identity, salt=cache_salt or "")
        return Request(tokens, params or SamplingParams(), namespace, continues_text=not messages)

    def prepare_all(
        self, prompts: str | SequenceOf[Prompt], params: SamplingParams | None, cache_salt: str | None
    ) -> list[Request]:
        return [
            self.prepare(prompt, params, cache_salt) for prompt in ([prompts] if isinstance(prompts, str) else prompts)
        ]

    def submit(self, request: Request, sink: Sink) -> Sequence:
        """`sink` gets each piece of the reply, or an error, on the engine's thread."""
        detokenizer = Detokenizer(self.tokenizer, request.tokens if request.continues_text else [])
        writer = ReplyWriter(detokenizer, StopFilter(request.params.stop), len(request.tokens), sink)
        sequence = Sequence(list(request.tokens), self._sampling(request), request.namespace, writer)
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


def _token_ids(prompt: Any) -> list[int]:
    try:
        return list(map(operator.index, prompt))
    except TypeError:
        raise RequestError("a prompt is a string, a list of token ids or a list of messages", "prompt") from None
