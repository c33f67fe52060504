"""The arrays that the sampling kernels read and write.

Both kernels sample a row in the same way, with no sort. The row is cut into blocks, and the blocks' maxima
show which few can hold a token that survives. Each filter is then a search for a threshold among those.
"""

from typing import Generic, NamedTuple, TypeVar

BLOCK = 64  # tokens; one word of a mask covers a block
MAX_ALTERNATIVES = 64

# The columns of `settings`. SCALE is log2(e) / temperature, or 0 for greedy.
SETTING_COLUMNS = 7
SCALE, TOP_K, TOP_P, MIN_P, TYPICAL_P, UNIFORM, REPETITION = range(SETTING_COLUMNS)

# The columns of `words`; -1 means none. A row's edits are its biases and then its penalties.
WORD_COLUMNS = 7
ALTERNATIVES, GIVEN_TOKEN, RANKS_EDITED, FIRST_BIAS, FIRST_PENALTY, END_PENALTY, MASK = range(WORD_COLUMNS)

# A row of results is the token that was drawn, then the likeliest. These stand where there is no token.
RESULT_COLUMNS = 1 + MAX_ALTERNATIVES
NONE_ALLOWED, NOT_FINITE = -1, -2

Array = TypeVar("Array")


class Draws(NamedTuple, Generic[Array]):
    settings: Array  # [rows, SETTING_COLUMNS], float32
    words: Array  # [rows, WORD_COLUMNS], int64
    edit_tokens: Array  # [edits], int64; no token twice among a row's biases, nor among its penalties
    edit_values: Array  # [edits], float32
    masks: Array  # [masks * blocks], int64: a bit for each token that is allowed
