"""Where snapshots are worth their room. Each is as large as the KV of many tokens."""

from collections.abc import Collection, Sequence
from itertools import pairwise

_MOST_MESSAGES = 8
_QUESTION_TOKENS = (64, 256, 512)  # how far before the end of a long message its document may end
_LEAST_SPACING_TOKENS = 256


def spacing_pages(snapshot_pages: int, page_size: int) -> int:
    """Snapshots at this spacing bound what is recomputed, and take no more room than the KV between them."""
    return max(1 << (snapshot_pages - 1).bit_length(), _LEAST_SPACING_TOKENS // page_size)


def prompt_depths(tokens: Sequence[int], message_ends: Collection[int], page_size: int) -> set[int]:
    """For regenerating, for going on from any recent message, and for another question after the same text."""
    ends = [place for place, token in enumerate(tokens, 1) if token in message_ends]
    last_start, _ = max(list(pairwise([0, *ends, len(tokens)]))[-2:], key=lambda part: part[1] - part[0])
    questions = [
        len(tokens) - back for back in _QUESTION_TOKENS if len(tokens) - back > last_start + _QUESTION_TOKENS[0]
    ]
    return {position // page_size for position in (len(tokens), *ends[-_MOST_MESSAGES:], *questions)}
