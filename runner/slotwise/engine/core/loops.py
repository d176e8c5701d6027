"""Tells that an answer has fallen into a loop: it writes the same tokens over and over.

Tables, code and lists repeat too, so only a long and exact repetition counts. The verdict is a
function of the tokens, and a replay therefore reaches the same one.
"""

from array import array

# An answer is ended once this many of its last tokens are a loop. loadtest/loops.py measures it.
LOOP_TOKENS = 1024
# Enough to name the cause when a limit has ended the answer anyway, and no text is at stake.
LOOP_TOKENS_AT_LIMIT = 256
MIN_REPEATS = 4
MAX_PERIOD = 2048
CHECK_EVERY = 64
# A loop's period is the distance back to the last place where this many final tokens stood.
_SOUGHT_TOKENS = 128


def ends_in_loop(tokens: "array[int]", length: int) -> bool:
    """Whether the last `length` tokens or more are one stretch, repeated MIN_REPEATS times."""
    if len(tokens) < length:
        return False
    size = tokens.itemsize
    recent = tokens[-MAX_PERIOD - _SOUGHT_TOKENS :].tobytes()
    sought = recent[-_SOUGHT_TOKENS * size :]
    at = recent.rfind(sought, 0, -size)
    if at < 0:
        return False
    period = (len(recent) - len(sought) - at) // size
    length = max(length, MIN_REPEATS * period)
    return len(tokens) >= length and tokens[-length:-period] == tokens[period - length :]
