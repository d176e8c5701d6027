"""Guesses a sequence's next tokens: what followed the last time that its latest tokens came up.

A draft is only ever checked against what is sampled anyway, so it cannot change an answer.
"""

from array import array

KEY_TOKENS = 3
MAX_DRAFT_TOKENS = 31
# The weight of the newest guess in the hit rate, which starts too low for any draft to pay.
LEARNING_RATE = 0.15
FIRST_HIT_RATE = 0.4


class Drafter:
    """It guesses whether or not its drafts are used, so it learns when they would pay for free."""

    __slots__ = ("_length", "_source", "hit_rate")

    def __init__(self) -> None:
        self.hit_rate = FIRST_HIT_RATE
        # The length at which the last guess was made, and where it was copied from, or 0.
        self._length = self._source = 0

    def draft(self, tokens: "array[int]") -> "array[int]":
        if len(tokens) != self._length:
            self._source = self._follow(tokens) or _last_occurrence(tokens)
            self._length = len(tokens)
        return (
            tokens[self._source : self._source + MAX_DRAFT_TOKENS] if self._source else array("i")
        )

    def _follow(self, tokens: "array[int]") -> int:
        """Scores the last guess against the tokens since, and stays with it if all were right."""
        if not self._source or len(tokens) < self._length:
            return 0
        for offset, token in enumerate(tokens[self._length : self._length + MAX_DRAFT_TOKENS + 1]):
            hit = tokens[self._source + offset] == token
            self.hit_rate += LEARNING_RATE * (hit - self.hit_rate)
            if not hit:
                return 0
        return self._source + len(tokens) - self._length


def _last_occurrence(tokens: "array[int]") -> int:
    """The position after the latest earlier occurrence of the last tokens, or 0."""
    data, size = tokens.tobytes(), tokens.itemsize
    at = data.rfind(data[-KEY_TOKENS * size :], 0, len(data) - size)
    return at // size + KEY_TOKENS if at >= 0 and at % size == 0 else 0
