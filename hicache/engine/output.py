"""From sampled tokens to what a caller receives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from hicache.chat.conversation import ToolCall
from hicache.chat.reading import join_calls, overlap
from hicache.engine.request import Request
from hicache.engine.sequence import FinishReason
from hicache.engine.tokenizer import Tokenizer
from hicache.errors import HicacheError
from hicache.sampler.draw import Sample
from hicache.tiers.restore import Hits

_CONTEXT_TOKENS = 8


@dataclass(slots=True)
class Result:
    """A reply, or the next piece of a streamed one."""

    text: str
    token_ids: list[int]
    logprobs: list[Sample]  # one for each token, if they were asked for
    finish_reason: FinishReason | Literal["tool_calls"] | None  # None until the last piece
    prompt_tokens: int
    cached_tokens_by_tier: dict[str, int]
    index: int = 0  # its place among the replies of the call
    reasoning: str = ""
    reasoning_tokens: int = 0  # how many of `token_ids` it took
    tool_calls: list[ToolCall] = field(default_factory=list)
    stop_reason: str | int | None = None  # the string or the token that ended it
    prompt_logprobs: list[Sample] = field(default_factory=list)  # in the first piece; the first token has none
    embedding: list[float] | None = None  # of length 1

    @property
    def cached_tokens(self) -> int:
        return sum(self.cached_tokens_by_tier.values())

    @staticmethod
    def join(pieces: Sequence["Result"]) -> "Result":
        return replace(
            pieces[-1],
            text="".join(piece.text for piece in pieces),
            token_ids=[token for piece in pieces for token in piece.token_ids],
            logprobs=[sample for piece in pieces for sample in piece.logprobs],
            reasoning="".join(piece.reasoning for piece in pieces),
            reasoning_tokens=sum(piece.reasoning_tokens for piece in pieces),
            tool_calls=join_calls([call for piece in pieces for call in piece.tool_calls]),
            prompt_logprobs=pieces[0].prompt_logprobs,
        )


Sink = Callable[[Result | HicacheError], None]


class Detokenizer:
    """Decodes a sliding window, since a token's text depends on its neighbours."""

    def __init__(self, tokenizer: Tokenizer, context: Sequence[int], hidden_tokens: frozenset[int]) -> None:
        self._decode, self._hidden_tokens = tokenizer.excerpt, hidden_tokens
        self._window = [token for token in context[-_CONTEXT_TOKENS:] if token not in hidden_tokens]
        # A window that started within a character would spoil the bytes after it too.
        while self._window and b"\x80" <= tokenizer.token_bytes(self._window[0]) < b"\xc0":
            del self._window[0]
        self._done_tokens = len(self._window)

    def push(self, token: int) -> str:
        if token in self._hidden_tokens:
            return ""
        self._window.append(token)
        text = self.flush()
        if not text or text.endswith("\ufffd"):  # part of a character, perhaps
            return ""
        del self._window[: self._done_tokens]
        self._done_tokens = len(self._window)
        return text

    def flush(self) -> str:
        return self._decode(self._window)[len(self._decode(self._window[: self._done_tokens])) :]


class StopFilter:
    """Ends text at the first stop string, holding back whatever may be the start of one."""

    def __init__(self, stops: list[str]) -> None:
        self._stops = stops
        self._held = ""
        self.found: str | None = None

    def push(self, text: str, is_last: bool) -> str:
        text = self._held + text
        if places := [(place, stop) for stop in self._stops if (place := text.find(stop)) >= 0]:
            end, self.found = min(places)
        else:
            end = len(text) - (0 if is_last else overlap(text, self._stops))
        self._held = text[end:]
        return text[:end]


class ReplyWriter:
    """A sequence's `Listener`. Stop strings apply to the content alone."""

    def __init__(self, request: Request, index: int, tokenizer: Tokenizer, sink: Sink) -> None:
        self.readout = request.new_readout()
        self._request, self._index, self._sink = request, index, sink
        self._detokenizer = Detokenizer(
            tokenizer, request.tokens if request.continues_text else [], request.hidden_tokens
        )
        self._parser = request.new_parser() if request.new_parser else None
        self._stops = StopFilter(request.params.stop)

    def on_sample(self, sample: Sample, hits: Hits, finish_reason: FinishReason | None) -> bool:
        piece = Result("", [], [], finish_reason, len(self._request.tokens), dict(vars(hits)), self._index)
        if readout := self.readout:
            piece.prompt_logprobs, self.readout = readout.samples, None
            if self._request.pooling:
                piece.embedding = (readout.state_sum / (np.linalg.norm(readout.state_sum) or 1)).astype("f").tolist()
        if self._request.params.max_tokens == 0:
            piece.finish_reason = "length"
        else:
            self._write(piece, sample)
        self._sink(piece)
        return not piece.finish_reason

    def on_error(self, error: HicacheError) -> None:
        self._sink(error)

    def _write(self, piece: Result, sample: Sample) -> None:
        piece.token_ids, piece.logprobs = [sample.token], [] if sample.logprob is None else [sample]
        is_last, is_stop_token = bool(piece.finish_reason), piece.finish_reason == "stop"
        text = "" if is_stop_token else self._detokenizer.push(sample.token)
        if is_last:
            text += self._detokenizer.flush()
        if parser := self._parser:
            was_reasoning = parser.parts.is_reasoning
            text, piece.reasoning, piece.tool_calls = parser.push(text, is_last)
            piece.reasoning_tokens = int(was_reasoning or parser.parts.is_reasoning or bool(piece.reasoning))
        piece.text = self._stops.push(text, is_last)
        if is_stop_token or self._stops.found:
            piece.stop_reason = self._stops.found or sample.token
            piece.finish_reason = "tool_calls" if parser and parser.parts.call_count else "stop"
