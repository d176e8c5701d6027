"""Hands out slots and cells. A slot is free, running a sequence, or cached.

A cached slot keeps the cells of the sequence that left it, until someone needs them.
"""

from collections.abc import Iterable

from slotwise.core.ledger import NO_MATCH, Ledger, Match
from slotwise.core.limits import Limits
from slotwise.core.sequence import Sequence


class Pool:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self.ledger = Ledger()
        self.running: dict[Sequence, int] = {}
        # Least recently used first.
        self.cached: list[int] = []

    @property
    def free_cells(self) -> int:
        return self._limits.cells - self.ledger.used

    def computed(self, sequence: Sequence) -> int:
        return self.ledger.length(self.running[sequence])

    def pending(self, sequence: Sequence) -> int:
        return len(sequence.tokens) - self.computed(sequence)

    def match(self, sequence: Sequence) -> Match:
        if not self._limits.forks_anywhere:
            return NO_MATCH
        # Cells hold no logits, so the last token is always computed.
        return self.ledger.match(sequence.request.salt, sequence.tokens[:-1])

    def cells_held(self, sequences: Iterable[Sequence], match: Match = NO_MATCH) -> int:
        """The cells that these running sequences, and a fork of `match`, keep from eviction."""
        slots = {self.running[sequence] for sequence in sequences}
        shared = self.ledger.shared_length(min(match.slots), slots) if match.length else 0
        return self.ledger.cells_of(slots) + max(0, match.length - shared)

    def acquire(self, sequence: Sequence, match: Match) -> None:
        slot = self.running[sequence] = self._best_slot(match)
        if slot in self.cached:
            self.cached.remove(slot)
            if slot in match.slots:
                self.ledger.trim(slot, match.length)
                return
            self.ledger.close(slot)
        if match.length:
            self.ledger.fork(min(match.slots), slot, match.length)
        else:
            self.ledger.open(slot, sequence.request.salt)

    def release(self, sequence: Sequence) -> None:
        slot = self.running.pop(sequence)
        if self._limits.forks_anywhere and self.ledger.length(slot):
            self.cached.append(slot)
        else:
            self.ledger.close(slot)

    def rewind(self, sequence: Sequence, length: int) -> None:
        """Leaves the sequence at most `length` cells."""
        self.ledger.trim(self.running[sequence], length if self._limits.forks_anywhere else 0)

    def evict(self, cells: int) -> bool:
        """Gives up as little cache as makes `cells` free, and says whether that was enough."""
        while self.free_cells < cells and self.cached:
            slot, short = self.cached[0], cells - self.free_cells
            if self.ledger.private_cells(slot) > short:
                self.ledger.trim(slot, self.ledger.length(slot) - short)
            else:
                self.ledger.close(self.cached.pop(0))
        return self.free_cells >= cells

    def _best_slot(self, match: Match) -> int:
        """A cached slot that holds just the match; else the lowest free; else the oldest cached."""
        for slot in self.cached:
            if slot in match.slots and self.ledger.length(slot) == match.length:
                return slot
        # Recurrent memory takes an extra pass for every hole in the slot numbers.
        for slot in range(self._limits.slots):
            if slot not in self.ledger.tips:
                return slot
        return self.cached[0]
