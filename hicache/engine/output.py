"""From sampled tokens to what a caller receives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hicache.engine.sequence import FinishReason
from hicache.engine.tokenizer import Tokenizer
from hicache.errors import HicacheError
from hicache.sampler.draw import Sample
from hicache.tiers.restore import Hits

_CONTEXT_TOKENS = 8


@dataclass(frozen=True)
class Result:
    """A reply, or the next piece of a streamed one."""

    text: str
    token_ids: list[int]
    logprobs: list[Sample]  # one for each token, if they were asked for
    finish_reason: FinishReason | None  # None until the last piece
    prompt_tokens: int
    cached_tokens_by_tier: dict[str, int]

    @property
    def cached_tokens(self) -> int:
        return sum(self.cached_tokens_by_tier.values())

    @staticmethod
    def join(pieces: Sequence["Result"]) -> "Result":
        return Result(
            "".join(piece.text for piece in pieces),
            [token for piece in pieces for token in piece.token_ids],
            [sample for piece in pieces for sample in piece.logprobs],
            pieces[-1].finish_reason,
            pieces[-1].prompt_tokens,
            pieces[-1].cached_tokens_by_tier,
        )


Sink = Callable[[Result | HicacheError], None]


class Detokenizer:
    """Decodes a sliding window, since a token's text depends on its neighbours."""

    def __init__(self, tokenizer: Tokenizer, context: Sequence[int]) -> None:
        self._decode = tokenizer.decode
        self._window = list(context[-_CONTEXT_TOKENS:])
        # A window that started within a character would spoil the bytes after it too.
        while self._window and b"\x80" <= tokenizer.token_bytes(self._window[0]) < b"\xc0":
            del self._window[0]
        self._done_tokens = len(self._window)

    def push(self, token: int) -> str:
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

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.stopped = False

    def push(self, text: str, is_last: bool) -> str:
        text, self._held = self._held + text, ""
        if places := [place for stop in self._stops if (place := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(places)]
        for place in range(0 if is_last else len(text)):
            if any(stop.startswith(text[place:]) for stop in self._stops):
                text, self._held = text[:place], text[place:]
                break
        return text


@dataclass
class ReplyWriter:
    """A sequence's `Listener`."""

    detokenizer: Detokenizer
    stops: StopFilter
    prompt_tokens: int
    sink: Sink

    def on_sample(self, sample: Sample, hits: Hits, finish_reason: FinishReason | None) -> bool:
        text = "" if finish_reason == "stop" else self.detokenizer.push(sample.token)
        if finish_reason:
            text += self.detokenizer.flush()
        text = self.stops.push(text, is_last=bool(finish_reason))
        if self.stops.stopped:
            finish_reason = "stop"
        logprobs = [] if sample.logprob is None else [sample]
        self.sink(Result(text, [sample.token], logprobs, finish_reason, self.prompt_tokens, dict(vars(hits))))
        return not finish_reason

    def on_error(self, error: HicacheError) -> None:
        self.sink(error)
