"""Whether the pool has room for a sequence. It reserves a likely output, not the largest."""

from collections.abc import Collection

from slotwise.engine.core.ledger import Match
from slotwise.engine.core.limits import Limits
from slotwise.engine.core.pool import Pool
from slotwise.engine.core.sequence import Sequence

FIRST_GUESS_TOKENS = 64
# The weight of the newest answer in the running mean of output lengths.
LEARNING_RATE = 1 / 8


class Room:
    def __init__(self, limits: Limits, pool: Pool) -> None:
        self._limits = limits
        self._pool = pool
        self._likely_output = float(FIRST_GUESS_TOKENS)

    def learn(self, finished: Sequence) -> None:
        self._likely_output += LEARNING_RATE * (len(finished.output) - self._likely_output)

    def demand(self, sequence: Sequence, computed: int) -> int:
        """The cells to set aside for a sequence that has its first `computed`."""
        return len(sequence.tokens) - computed + self._growth([sequence])

    def fits(
        self, sequence: Sequence, match: Match, beside: Collection[Sequence], reserved: int
    ) -> bool:
        """Whether it fits beside these running sequences, once all else is evicted."""
        room = self._limits.cells - reserved - self.demand(sequence, match.length)
        room -= sum([len(other.tokens) - other.computed for other in beside]) + self._growth(beside)
        # Counting the cells that are held is slow, and the cells in use are a bound on them.
        return self._pool.ledger.used <= room or self._pool.cells_held(beside, match) <= room

    def _growth(self, sequences: Collection[Sequence]) -> int:
        likely, least, cells = int(self._likely_output), self._limits.headroom_tokens, 0
        for sequence in sequences:
            # Half, since sequences are at all stages and do not peak together.
            growth = (likely - len(sequence.output)) // 2
            growth = growth if growth > least else least
            cells += growth if growth < sequence.growth_left else sequence.growth_left
        return cells
