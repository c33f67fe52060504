"""Guesses at a sequence's next tokens, from its own text and from what followed it in the cache.

A step computes a draft beside the last token and samples at every position. Draws are keyed by position,
so keeping the samples up to the first that differs from the draft gives exactly the reply without drafts.
"""

from collections.abc import Sequence
from itertools import cycle, islice

from hicache.radix.tree import Node
from hicache.tiers.snapshots.chains import STATE_TOKEN

MAX_DRAFT_TOKENS = 31

# A guess is classed by the length of the match behind it, as a power of two. The first class is the tree's.
_MATCH_TOKENS = (2, 4, 8, 16)
_FIRST_CHANCES = (0.85, 0.3, 0.55, 0.75, 0.88)
_FIRST_WEIGHT = 4.0
_MEMORY = 0.98


class Drafter:
    """It learns how often each class of guess is right, whether or not the guess was worth computing."""

    def __init__(self) -> None:
        self._text = ""  # a character for each token, which lets `rfind` do the searching
        self._guess: list[int] = []
        self._matched = 0  # tokens; 0 for a guess from the tree
        self._chances = list(_FIRST_CHANCES)
        self._weights = [_FIRST_WEIGHT] * len(_FIRST_CHANCES)

    def propose(self, tokens: Sequence[int], continuation: list[int], row_cost: float) -> list[int]:
        """As many tokens as raise the expected tokens a second, where each costs `row_cost` of a step."""
        new_tokens = tokens[len(self._text) :]
        self._learn(new_tokens)
        self._text += "".join(map(chr, new_tokens))
        self._guess, self._matched = (continuation, 0) if continuation else self._look_back()
        chance = expected_tokens = 1.0
        for place in range(len(self._guess)):
            chance *= self._chances[self._class_of(place)]
            if chance * (1 + place * row_cost) <= expected_tokens * row_cost:
                return self._guess[:place]
            expected_tokens += chance
        return self._guess

    def _learn(self, tokens: Sequence[int]) -> None:
        for place, (guess, token) in enumerate(zip(self._guess, tokens, strict=False)):
            kind = self._class_of(place)
            self._weights[kind] = self._weights[kind] * _MEMORY + 1
            self._chances[kind] += ((guess == token) - self._chances[kind]) / self._weights[kind]
            if guess != token:
                return

    def _class_of(self, place: int) -> int:
        return self._matched and min((self._matched + place).bit_length() - 1, len(_MATCH_TOKENS))

    def _look_back(self) -> tuple[list[int], int]:
        """What followed the latest of the longest matches of the text's end."""
        text, end, matched = self._text, len(self._text) - 1, 0
        for length in _MATCH_TOKENS:
            if (start := text.rfind(text[-length:], 0, end)) < 0:
                break
            end, matched = start + length, length
        following = text[end : end + MAX_DRAFT_TOKENS] if matched else ""
        return list(map(ord, islice(cycle(following), MAX_DRAFT_TOKENS))), matched


def continuation(node: Node | None, rest: list[int]) -> list[int]:
    """The tokens that the tree has after `node` and then `rest`, along its newest branches."""
    if node and rest:
        node, shared = node.closest_child(rest) or (None, 0)
        if shared < len(rest):
            return []
    found = list(node.tokens[len(rest) :]) if node and rest else []
    while node and len(found) < MAX_DRAFT_TOKENS:
        node = next((child for child in reversed(node.children.values()) if child.tokens[0] != STATE_TOKEN), None)
        found += node.tokens if node else ()
    return found[:MAX_DRAFT_TOKENS]
