"""Hands out slots and cells. A slot is free, running a sequence, or cached.

A cached slot keeps the cells of the sequence that left it, until someone needs them.
"""

from collections.abc import Collection, Iterable

from slotwise.engine.core.ledger import NO_MATCH, Ledger, Match
from slotwise.engine.core.limits import Limits
from slotwise.engine.core.sequence import Sequence, TokenArray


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

    def slots_needed(self, sequences: Collection[Sequence]) -> int:
        """Memory that cannot be rewound takes a second slot to keep a stem in."""
        if self._limits.forks != "at its end":
            return len(sequences)
        # Those that think first come to their stems at odd times, so the spare slots serve them.
        stems = sum(s.request.probes and not (s.output or s.is_helper) for s in sequences)
        return len(sequences) + stems

    def idle_slots(self) -> int:
        return self._limits.slots - self._limits.spare_slots - self.slots_needed(self.running)

    def token_at(self, sequence: Sequence, position: int) -> int | None:
        """The token in a cell that the sequence has just computed, if it got that far."""
        if position >= sequence.computed:
            return None
        tip = self.ledger.tips[self.running[sequence]]
        return tip.tokens[position - tip.start]

    def extend(self, sequence: Sequence, tokens: TokenArray) -> None:
        self.ledger.extend(self.running[sequence], tokens)
        sequence.computed += len(tokens)

    def match(self, sequence: Sequence) -> Match:
        """The longest prefix that it can fork."""
        return self._match(sequence, whole=self._limits.forks != "anywhere")

    def overlap(self, sequence: Sequence) -> int:
        """The longest prefix that any slot holds, whether it can be forked there or not."""
        return self._match(sequence, whole=False).length

    def cells_held(self, sequences: Iterable[Sequence], match: Match = NO_MATCH) -> int:
        """The cells that these running sequences, and a fork of `match`, keep from eviction."""
        slots = {self.running[sequence] for sequence in sequences}
        shared = self.ledger.shared_length(min(match.slots), slots) if match.length else 0
        return self.ledger.cells_of(slots, set()) + max(0, match.length - shared)

    def acquire(self, sequence: Sequence, match: Match) -> None:
        self.running[sequence] = self._slot_for(match)
        self._seat(sequence, match)

    def mark_stem(self, sequence: Sequence) -> None:
        """Makes its tokens, all computed, the point that its probes start from."""
        sequence.stem = len(sequence.tokens)
        if self._limits.forks == "at its end":
            self.checkpoint(sequence)

    def reseat(self, sequence: Sequence) -> None:
        """Brings its slot into line with a new probe."""
        slot, match = self.running[sequence], self.match(sequence)
        if slot not in match.slots:
            self.ledger.close(slot)
        self._seat(sequence, match)

    def release(self, sequence: Sequence) -> None:
        slot = self.running.pop(sequence)
        if self._limits.forks != "never" and self.ledger.length(slot) and not sequence.is_helper:
            self.cached.append(slot)
        else:
            self.ledger.close(slot)

    def checkpoint(self, sequence: Sequence) -> None:
        """Caches the sequence as it is now, if a slot can be had."""
        if len(self.running) < self._limits.slots:
            slot = self._slot_for(NO_MATCH)
            self.ledger.fork(self.running[sequence], slot, sequence.computed)
            self.cached.append(slot)

    def rewind(self, sequence: Sequence, length: int) -> None:
        """Leaves the sequence at most `length` cells."""
        length = min(length, sequence.computed)
        if length and self._limits.forks == "anywhere":
            self.ledger.trim(self.running[sequence], length)
            sequence.computed = length
        else:
            self.ledger.clear(self.running[sequence])
            sequence.computed = 0

    def evict(self, cells: int) -> bool:
        """Gives up as little cache as makes `cells` free, and says whether that was enough."""
        if self.free_cells >= cells:
            return True
        running = set(self.running.values())
        for slot in list(self.cached):
            short, length = cells - self.free_cells, self.ledger.length(slot)
            if short <= 0:
                break
            if self._limits.forks == "anywhere" and self.ledger.private_cells(slot) > short:
                self.ledger.trim(slot, length - short)
            elif self.ledger.shared_length(slot, running) < length:
                self.cached.remove(slot)
                self.ledger.close(slot)
        return self.free_cells >= cells

    def _seat(self, sequence: Sequence, match: Match) -> None:
        slot, sequence.computed = self.running[sequence], match.length
        if slot in match.slots:
            self.ledger.trim(slot, match.length)
        elif match.length:
            self.ledger.fork(min(match.slots), slot, match.length)
        else:
            self.ledger.open(slot, sequence.request.salt)
        if sequence.stem and self._limits.forks == "at its end":
            sequence.checkpoints = [sequence.stem] if match.length < sequence.stem else []

    def _match(self, sequence: Sequence, whole: bool) -> Match:
        if self._limits.forks == "never":
            return NO_MATCH
        tokens = sequence.tokens[: sequence.reusable]
        return self.ledger.match(sequence.request.salt, tokens, whole)

    def _slot_for(self, match: Match) -> int:
        """Takes an empty slot, or a cached one of the match where that loses least."""
        ending_there = (s for s in match.slots if self.ledger.length(s) == match.length)
        if (slot := next((s for s in ending_there if s in self.cached), None)) is not None:
            self.cached.remove(slot)
            if self._limits.forks == "anywhere":
                return slot
            # A checkpoint is the only way back to its position, so it is the last to go.
            self.cached.append(slot)
        # Recurrent memory takes an extra pass for every hole in the slot numbers.
        for slot in range(self._limits.slots):
            if slot not in self.ledger.tips:
                return slot
        slot = self._least_needed()
        self.cached.remove(slot)
        if slot not in match.slots:
            self.ledger.close(slot)
        return slot

    def _least_needed(self) -> int:
        """The least recently used of the cached slots, sparing the checkpoints of stems."""
        if self._limits.forks == "at its end":
            stems = {(slot, sequence.stem) for sequence, slot in self.running.items()}
            for slot in self.cached:
                tip = self.ledger.tips[slot]
                if stems.isdisjoint((owner, tip.end) for owner in tip.owners):
                    return slot
        return self.cached[0]
