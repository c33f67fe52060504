"""Rules shape each draw from the tokens that came before it."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, Self

import numpy as np

from hicache.sampler.draw import Draw, Penalty


class Rule(Protocol):
    def shape(self, draw: Draw) -> None: ...

    def advance(self, token: int) -> None: ...

    def fork(self) -> Self:
        """A copy that goes on by itself."""


class Penalties:
    """The repetition penalty covers the prompt too; the other two count only the reply."""

    def __init__(self, prompt: Sequence[int], repetition: float, presence: float, frequency: float) -> None:
        self._repetition, self._presence, self._frequency = repetition, presence, frequency
        self._tokens = np.unique(np.array(prompt if repetition != 1 else [], np.int64))
        self._counts = np.zeros(len(self._tokens), np.float32)

    def shape(self, draw: Draw) -> None:
        deductions = self._counts * self._frequency + np.sign(self._counts) * self._presence
        draw.penalty = Penalty(self._repetition, self._tokens, deductions)

    def advance(self, token: int) -> None:
        place = self._tokens.searchsorted(token)
        if place < len(self._tokens) and self._tokens[place] == token:
            self._counts[place] += 1
        else:
            self._tokens, self._counts = np.insert(self._tokens, place, token), np.insert(self._counts, place, 1)

    def fork(self) -> Self:
        return copy.deepcopy(self)


@dataclass
class ReasoningBudget:
    """Ends the reasoning for the model, once it has had its tokens."""

    token_bytes: Callable[[int], bytes]
    opening: bytes  # what the reply must start with to be reasoning; empty if the prompt has opened it
    closing: bytes
    closing_tokens: Sequence[int]
    tokens_left: int
    text: bytes = b""  # the end of the reasoning so far
    has_ended: bool = False

    def shape(self, draw: Draw) -> None:
        if not self.has_ended and not self.opening and -len(self.closing_tokens) < self.tokens_left <= 0:
            draw.force(self.closing_tokens[-self.tokens_left])

    def advance(self, token: int) -> None:
        self.text = self.text[-len(self.closing) - len(self.opening) :] + self.token_bytes(token)
        if not self.opening:
            self.tokens_left -= 1
            self.has_ended |= self.closing in self.text
        elif self.text.lstrip().startswith(self.opening):
            self.opening = b""
        else:
            self.has_ended |= not self.opening.startswith(self.text.lstrip())

    def fork(self) -> Self:
        return replace(self)
