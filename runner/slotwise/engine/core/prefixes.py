"""Sees to it that a prefix which several sequences have in common is computed once.

Where memory forks only at its end, the sequence that computes a prefix stops at the point where
others part from it, and leaves a checkpoint there.
"""

from bisect import insort
from collections.abc import Iterable

from slotwise.engine.core.ledger import Match
from slotwise.engine.core.limits import Limits
from slotwise.engine.core.pool import Pool
from slotwise.engine.core.sequence import Sequence, common_length

# A prompt counts as cached with this many tokens in the pool for each that is not.
CACHED_RATIO = 4


class PrefixSharing:
    def __init__(self, limits: Limits, pool: Pool) -> None:
        self._limits = limits
        self._pool = pool

    def worth_waiting(self, sequence: Sequence, match: Match) -> tuple[Sequence, int] | None:
        """A running sequence that is about to hold a longer prefix, and that prefix's length."""
        wanted = min(match.length + self._limits.shared_tokens, sequence.reusable)
        if self._limits.forks == "never" or wanted == match.length:
            return None
        following = sequence.tokens[match.length : wanted]
        for other in self._pool.running:
            if other.tokens[match.length : wanted] != following:
                continue
            length = self._shared(other, sequence)
            if length >= wanted and (length := self._reachable(other, length)):
                return other, length
        return None

    def may_overtake(self, sequence: Sequence, match: Match, passed: list[Sequence]) -> bool:
        """Whether it is mostly cached, and none of `passed` is more urgent or often overtaken."""
        left = len(sequence.tokens) - match.length
        return CACHED_RATIO * left <= match.length and all(
            other.overtaken < self._limits.overtakes
            and other.request.priority >= sequence.request.priority
            for other in passed
        )

    def plan_checkpoints(self, sequence: Sequence, waiting: Iterable[Sequence]) -> None:
        """Plans the checkpoints of a sequence that has just started.

        A prefix that another slot has run past is taken as a sign that more will come for it.
        """
        if self._limits.forks == "at its end":
            lengths = {self._pool.overlap(sequence), *(self._shared(sequence, s) for s in waiting)}
            for length in sorted(lengths):
                if length >= sequence.computed + self._limits.shared_tokens:
                    self._reachable(sequence, length)

    def _reachable(self, owner: Sequence, length: int) -> int:
        """How much of its first `length` tokens the owner will come to offer. 0 if no more."""
        if self._limits.forks == "anywhere":
            return length
        computed, length = owner.computed, min(length, len(owner.tokens) - 1)
        # Each checkpoint costs a slot and a pass, so one nearby will do.
        nearest = max(computed, length - self._limits.shared_tokens)
        if nearby := [point for point in owner.checkpoints if nearest < point <= length]:
            return nearby[-1]
        if computed < length:
            insort(owner.checkpoints, length)
            return length
        return 0

    @staticmethod
    def _shared(owner: Sequence, other: Sequence) -> int:
        if owner.request.salt != other.request.salt:
            return 0
        return min(common_length(owner.tokens, other.tokens), other.reusable)
