"""Decides whether a waiting sequence may start. It reserves a likely output, not the largest."""

from collections.abc import Collection

from slotwise.core.ledger import Match
from slotwise.core.limits import Limits
from slotwise.core.pool import Pool
from slotwise.core.sequence import Sequence

FIRST_GUESS_TOKENS = 64
# The weight of the newest answer in the running mean of output lengths.
LEARNING_RATE = 1 / 8


class Admission:
    def __init__(self, limits: Limits, pool: Pool) -> None:
        self._limits = limits
        self._pool = pool
        self._likely_output = float(FIRST_GUESS_TOKENS)

    def learn(self, finished: Sequence) -> None:
        self._likely_output += LEARNING_RATE * (len(finished.output) - self._likely_output)

    def demand(self, sequence: Sequence, computed: int) -> int:
        """The cells to set aside for a sequence that has its first `computed`."""
        # Half, since sequences are at all stages and do not peak together.
        likely = int(self._likely_output - len(sequence.output)) // 2
        growth = min(max(likely, self._limits.headroom_tokens), sequence.growth_left)
        return len(sequence.tokens) - computed + growth

    def fits(
        self, sequence: Sequence, match: Match, beside: Collection[Sequence], reserved: int
    ) -> bool:
        """Whether it fits beside these running sequences, once all else is evicted."""
        cells = reserved + self._pool.cells_held(beside, match)
        cells += self.demand(sequence, match.length)
        cells += sum(self.demand(other, self._pool.computed(other)) for other in beside)
        return cells <= self._limits.cells
