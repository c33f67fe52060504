"""Words that a reply may not hold, and words that it must. Both are matched in the text, however it is tokenised."""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate
from typing import Self

import numpy as np

from hicache.sampler.draw import Draw

# Only ASCII letters and digits join into words, so a word in a script without spaces is found anywhere.
_JOINED = re.compile(rb"[a-z0-9]{2}")
_URGE_PER_TOKEN = 0.5  # logits


class Vocabulary:
    """Every token's bytes in lower case, ready to be searched."""

    def __init__(self, token_bytes: Iterable[bytes]) -> None:
        self.texts = [text.lower() for text in token_bytes]
        self._order = sorted(range(len(self.texts)), key=self.texts.__getitem__)
        self._joined = b"\xff".join(self.texts)  # a byte that no word has
        self._starts = [0, *accumulate(len(text) + 1 for text in self.texts)]

    def ending_a_word_with(self, rest: bytes) -> list[int]:
        """The tokens that start with `rest`, and do not carry the word on."""
        bounds = (bisect_left(self._order, text, key=self.texts.__getitem__) for text in (rest, rest + b"\xff"))
        return [token for token in self._order[slice(*bounds)] if _is_edge(self.texts[token], len(rest))]

    def holding(self, word: bytes) -> list[int]:
        """The tokens that hold the whole word after their first byte."""
        tokens, at = [], -1
        while (at := self._joined.find(word, at + 1)) >= 0:
            token = bisect_right(self._starts, at) - 1
            if at > self._starts[token] and _is_edge(self._joined, at) and _is_edge(self._joined, at + len(word)):
                tokens.append(token)
        return tokens


class Blocklist:
    def __init__(self, words: Iterable[str], vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        # `bytes.lower` knows only ASCII.
        forms = {form for word in map(str.strip, words) for form in (word, word.lower(), word.title(), word.upper())}
        self._words = {form.encode().lower() for form in forms}
        self.longest_bytes = max(map(len, self._words))
        self._anywhere = np.array([token for word in self._words for token in vocabulary.holding(word)], np.int64)
        self._rests: dict[bytes, list[bytes]] = defaultdict(list)  # by the start of a word
        for word in self._words:
            for cut in range(len(word)):
                self._rests[word[:cut]].append(word[cut:])
        self._completing = cache(self._find_completing)

    def tokens_after(self, text: bytes) -> list[np.ndarray]:
        """Those that would leave the text with a whole banned word."""
        starts = [text[at:] for at in range(len(text)) if text[at:] in self._rests and _is_edge(text, at)]
        joins = bool(text[-1:].isalnum())
        return [self._anywhere, self._completing(b"", joins), *(self._completing(start, False) for start in starts)]

    def occurs_in(self, text: str) -> bool:
        data = text.encode().lower()
        found = (match for word in self._words for match in re.finditer(re.escape(word), data))
        return any(_is_edge(data, match.start()) and _is_edge(data, match.end()) for match in found)

    def _find_completing(self, start: bytes, after_letter: bool) -> np.ndarray:
        rests = [rest for rest in self._rests[start] if not (after_letter and rest[:1].isalnum())]
        return np.array([token for rest in rests for token in self.vocabulary.ending_a_word_with(rest)], np.int64)


@dataclass
class BannedWords:
    blocklist: Blocklist
    text: bytes = b""  # the end of the reply

    def shape(self, draw: Draw) -> None:
        draw.banned += self.blocklist.tokens_after(self.text)

    def advance(self, token: int) -> None:
        self.text = (self.text + self.blocklist.vocabulary.texts[token])[-self.blocklist.longest_bytes - 1 :]

    def fork(self) -> Self:
        return replace(self)


@dataclass
class RequiredWords:
    """The reply cannot end without them. They grow likelier with each token, and are forced when room runs out."""

    token_bytes: Callable[[int], bytes]
    missing: dict[str, Sequence[int]]  # each word's tokens, with a space before it
    stop_tokens: Collection[int]
    tokens_left: int
    text: bytes = b""
    rest_of_word: Sequence[int] = ()
    waited_tokens: int = 0

    def shape(self, draw: Draw) -> None:
        if not self.missing:
            return
        draw.banned.append(self.stop_tokens)
        if self.rest_of_word:
            draw.force(self.rest_of_word[0])
        elif self.tokens_left <= sum(map(len, self.missing.values())):
            draw.force(next(iter(self.missing.values()))[0])
        else:
            for first in {tokens[0] for tokens in self.missing.values()}:
                draw.biases[first] = draw.biases.get(first, 0) + _URGE_PER_TOKEN * self.waited_tokens

    def advance(self, token: int) -> None:
        if not self.missing:
            return
        begun = [self.rest_of_word] if self.rest_of_word else self.missing.values()
        self.rest_of_word = next((tokens[1:] for tokens in begun if tokens[0] == token), ())
        self.text = self.text[-4 * max(map(len, self.missing)) :] + self.token_bytes(token)
        text = self.text.decode(errors="replace")
        missing = {word: tokens for word, tokens in self.missing.items() if word not in text}
        self.waited_tokens = self.waited_tokens + 1 if len(missing) == len(self.missing) else 0
        self.missing, self.tokens_left = missing, self.tokens_left - 1

    def fork(self) -> Self:
        return replace(self)


def _is_edge(text: bytes, at: int) -> bool:
    return not (at and _JOINED.match(text, at - 1))
