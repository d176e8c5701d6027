"""Guesses a sequence's next tokens: what followed the last time that its latest tokens came up.

A draft is only ever checked against what is sampled anyway, so it cannot change an answer.
"""

from array import array
from typing import NamedTuple
from weakref import WeakKeyDictionary

from slotwise.engine.core.costs import BatchShape
from slotwise.engine.core.limits import Limits
from slotwise.engine.core.pool import Pool
from slotwise.engine.core.sequence import Sequence, TokenArray

KEY_TOKENS = 3
MAX_DRAFT_TOKENS = 31
# The weight of the newest guess in the hit rate, which starts too low for any draft to pay.
LEARNING_RATE = 0.15
FIRST_HIT_RATE = 0.4
# With more sequences than these, a batch is too full for drafts to pay.
MAX_DRAFTING = 8
MIN_HIT_RATE = 0.5
DRAFT_TOKENS = (3, 7, 15, MAX_DRAFT_TOKENS)
# Drafts must promise this much, since the estimate of their cost is rough.
MIN_GAIN = 1.25


class Drafted(NamedTuple):
    drafts: dict[Sequence, TokenArray]
    # Of the batch with them.
    shape: BatchShape


class Drafts:
    def __init__(self, limits: Limits, pool: Pool) -> None:
        self._limits = limits
        self._pool = pool
        self.drafters: WeakKeyDictionary[Sequence, Drafter] = WeakKeyDictionary()

    def choose(self, decoding: list[Sequence]) -> Drafted | None:
        """The drafts that give the most tokens a second, if any pay.

        It goes by the first estimate of costs, not a measured one, so that a lone request repeats.
        """
        limits, pool = self._limits, self._pool
        if limits.forks != "anywhere" or len(decoding) > MAX_DRAFTING:
            return None
        drafters = {s: self.drafters.setdefault(s, Drafter()) for s in decoding}
        guesses = {s: drafters[s].draft(s.tokens)[: s.growth_left] for s in decoding if s.output}
        drafts = {
            s: ids for s, ids in guesses.items() if ids and drafters[s].hit_rate > MIN_HIT_RATE
        }
        if not drafts:
            return None
        # A draft may evict cache, but is never worth a preemption.
        room = min(limits.batch_outputs, limits.cells - pool.cells_held())
        offers = []
        for size in (0, *DRAFT_TOKENS):
            shape, likely_tokens = BatchShape(), 0.0
            for sequence in decoding:
                count = 1 + min(size, len(drafts.get(sequence, ())))
                shape = shape.plus(sequence.computed, count, count, sequence.computed)
                likely_tokens += sum(drafters[sequence].hit_rate ** ahead for ahead in range(count))
            if not size or shape.tokens <= room:
                seconds = limits.costs.seconds(limits.costs.work(shape, pool.ledger.used))
                offers.append((seconds / likely_tokens * (MIN_GAIN if size else 1), size, shape))
        _, size, shape = min(offers)
        return Drafted({s: draft[:size] for s, draft in drafts.items()}, shape) if size else None


class Drafter:
    """It guesses whether or not its drafts are used, so it learns when they would pay for free."""

    __slots__ = ("_length", "_source", "hit_rate")

    def __init__(self) -> None:
        self.hit_rate = FIRST_HIT_RATE
        # The length at which the last guess was made, and where it was copied from, or 0.
        self._length = self._source = 0

    def draft(self, tokens: TokenArray) -> TokenArray:
        if len(tokens) != self._length:
            self._source = self._follow(tokens) or _last_occurrence(tokens)
            self._length = len(tokens)
        return (
            tokens[self._source : self._source + MAX_DRAFT_TOKENS] if self._source else array("i")
        )

    def _follow(self, tokens: TokenArray) -> int:
        """Scores the last guess against the tokens since, and stays with it if all were right."""
        if not self._source or len(tokens) < self._length:
            return 0
        for offset, token in enumerate(tokens[self._length : self._length + MAX_DRAFT_TOKENS + 1]):
            hit = tokens[self._source + offset] == token
            self.hit_rate += LEARNING_RATE * (hit - self.hit_rate)
            if not hit:
                return 0
        return self._source + len(tokens) - self._length


def _last_occurrence(tokens: TokenArray) -> int:
    """The position after the latest earlier occurrence of the last tokens, or 0."""
    data, size = tokens.tobytes(), tokens.itemsize
    at = data.rfind(data[-KEY_TOKENS * size :], 0, len(data) - size)
    return at // size + KEY_TOKENS if at >= 0 and at % size == 0 else 0
