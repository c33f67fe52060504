"""Where recurrent state lies, and a step's use of it as one array of integers.

A sequence's state is a run of lines of 32 float32 values, laid over ordinary pages. For each layer it has

    history = [channels / 32, taps - 1] lines: the convolution's last inputs, oldest first
    matrices = [value heads, value_dim / 32, key_dim] lines

The array starts with a header for each span. A span is cut into pieces, after each of which the state may be saved.
A table is where a list of pages starts in the array, or 0 for none.
"""

from collections.abc import Sequence

import numpy as np

from hicache.kernels.interface import Span, StepLimits
from hicache.layout import BLOCK_TOKENS, PageLayout

HEADER_WORDS, PIECE_WORDS = 4, 2
FIRST_ROW, SOURCE_TABLE, FIRST_PIECE, END_PIECE = range(HEADER_WORDS)
END_ROW, TARGET_TABLE = range(PIECE_WORDS)


def most_state_words(layout: PageLayout, limits: StepLimits) -> int:
    """Saves lie on page boundaries, but for one in each span."""
    pieces = limits.tokens // BLOCK_TOKENS + 3 * limits.sequences
    return limits.sequences * (HEADER_WORDS + layout.state_pages) + pieces * (PIECE_WORDS + layout.state_pages)


def state_words(spans: Sequence[Span], headers: int) -> np.ndarray:
    """The spans' rows follow one another. Headers beyond the spans' have no pieces."""
    words, row = [0] * (headers * HEADER_WORDS), 0

    def table(pages: list[int]) -> int:
        words.extend(pages)
        return len(words) - len(pages)

    for index, span in enumerate(spans):
        source = table(span.state.pages) if span.state and span.start else 0
        pieces = [
            (row + position - span.start, table(pages)) for position, pages in (span.state.saves if span.state else ())
        ]
        end_row = row + len(span.tokens)
        pieces += [] if pieces and pieces[-1][END_ROW] == end_row else [(end_row, 0)]
        first_piece = table([word for piece in pieces for word in piece])
        words[index * HEADER_WORDS : (index + 1) * HEADER_WORDS] = row, source, first_piece, len(words)
        row = end_row
    return np.array(words)
