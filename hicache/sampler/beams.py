"""Which beams go on and which have ended. It chooses as Transformers does, with its default rule for stopping."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from hicache.sampler.draw import Sample
from hicache.sampler.rules import Rule


@dataclass(frozen=True, eq=False)
class Beam:
    rules: Sequence[Rule]
    samples: tuple[Sample, ...] = ()
    logprob: float = 0.0

    def extended(self, sample: Sample, logprob: float) -> "Beam":
        rules = [rule.fork() for rule in self.rules]
        for rule in rules:
            rule.advance(sample.token)
        return Beam(rules, (*self.samples, sample), logprob)


class BeamSearch:
    def __init__(
        self, rules: Sequence[Rule], width: int, length_penalty: float, max_tokens: int, stop_tokens: Collection[int]
    ) -> None:
        self.open = [Beam(rules)]
        self.ended: list[Beam] = []  # the best first
        self._width = width
        self._length_penalty = length_penalty
        self._max_tokens = max_tokens
        self._stop_tokens = stop_tokens

    def advance(self, rankings: Sequence[Sample]) -> list[Beam]:
        """Takes each open beam's likeliest next tokens. Returns the beams that nothing continues."""
        candidates = [
            (beam.logprob + logprob, beam, Sample(token, logprob, ranking.top_logprobs))
            for beam, ranking in zip(self.open, rankings, strict=True)
            for token, logprob in ranking.top_logprobs
        ]
        candidates.sort(key=lambda candidate: -candidate[0])
        dropped, self.open = dict.fromkeys(self.open), []
        for place, (logprob, beam, sample) in enumerate(candidates):
            if sample.token in self._stop_tokens or len(beam.samples) + 1 == self._max_tokens:
                if place < self._width:
                    self.ended.append(Beam((), (*beam.samples, sample), logprob))
            elif len(self.open) < self._width:
                self.open.append(beam.extended(sample, logprob))
                dropped.pop(beam, None)
        self.ended = sorted(self.ended, key=self._score, reverse=True)[: self._width]
        if len(self.ended) == self._width and self.open and self._score(self.open[0]) <= self._score(self.ended[-1]):
            self.open = []
        return list(dropped)

    def _score(self, beam: Beam) -> float:
        return beam.logprob / len(beam.samples) ** self._length_penalty
