"""Moves sequences between the queue and the pool.

Invariants:
- Rank decides admission and preemption. Only a sequence whose prompt is mostly cached may overtake
  another, and each is overtaken a bounded number of times.
- A sequence that waits for a prefix holds no slot and no cells. Once its turn has come, it lends
  its rank to the sequence that computes that prefix.
- `holdup` is why the first in the queue waits. It is reset when another takes that place.
"""

from bisect import bisect_left, insort
from collections.abc import Collection, Iterable
from itertools import islice
from operator import attrgetter

from slotwise.engine.core.ledger import Match
from slotwise.engine.core.limits import Limits
from slotwise.engine.core.pool import Pool
from slotwise.engine.core.sequence import Rank, Sequence, common_length
from slotwise_protocol.messages import Holdup

# A prompt counts as cached with this many tokens in the pool for each that is not.
CACHED_RATIO = 4
FIRST_GUESS_TOKENS = 64
# The weight of the newest answer in the running mean of output lengths.
LEARNING_RATE = 1 / 8
# How many waiting sequences are searched for prefixes in common with running ones.
LOOKAHEAD = 64

# The running sequences, each with its own rank or with a better one that is lent to it.
Ranks = dict[Sequence, Rank]

_by_rank = attrgetter("rank")


class PrefixSharing:
    """Sees to it that a prefix which several sequences have in common is computed once.

    Where memory forks only at its end, the sequence that computes a prefix stops at the point where
    others part from it, and leaves a checkpoint there.
    """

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


class CellBudget:
    """Whether the pool has room for a sequence. It reserves a likely output, not the largest."""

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


class Admission:
    def __init__(self, limits: Limits, pool: Pool) -> None:
        self.waiting: list[Sequence] = []
        self.holdup: Holdup | None = None
        self.preemptions = 0
        # The first in the queue did not fit, and is not tried again until something changes.
        self.blocked = False
        # A prompt or a checkpoint has just been computed, so more prefixes may now be cached.
        self.prompt_came_in = False
        self._limits = limits
        self._pool = pool
        self._budget = CellBudget(limits, pool)
        self._prefixes = PrefixSharing(limits, pool)
        # How many may run at once. A failed decode lowers it for a while.
        self._width = self._most_width = limits.slots - limits.spare_slots

    def enqueue(self, sequence: Sequence, holdup: Holdup | None = None) -> None:
        place = self._place(sequence)
        self.waiting.insert(place, sequence)
        self._note(place, holdup)
        self.blocked = False

    def remove(self, sequence: Sequence) -> None:
        if sequence.finish_reason:
            self._budget.learn(sequence)
        if sequence in self._pool.running:
            self._pool.release(sequence)
            self._width = min(2 * self._width, self._most_width)
            self.blocked = False
        else:
            self._dequeue(self._place(sequence))

    def preempt(self, sequence: Sequence) -> None:
        self._pool.release(sequence)
        if sequence.is_helper:
            return
        sequence.checkpoints.clear()
        self.enqueue(sequence, "cells")
        self.preemptions += 1

    def halve(self) -> None:
        """Lets only the first half of the running sequences go on, until one of them ends."""
        order = sorted(self._pool.running, key=_by_rank)
        self._width = (len(order) + 1) // 2
        for sequence in order[self._width :]:
            self.preempt(sequence)

    def admit(self) -> list[Sequence]:
        """Starts the sequences that may start. Returns all the running ones, in order."""
        ranks = {sequence: sequence.rank for sequence in self._pool.running}
        if not self.blocked:
            self._admit_in_order(ranks)
        if self.prompt_came_in:
            self.prompt_came_in = False
            self._admit_cached(ranks)
        return sorted(ranks, key=ranks.__getitem__)

    def _admit_in_order(self, ranks: Ranks) -> None:
        # Sequences that wait for a prefix are passed over, but a slot and cells are kept for each.
        passed = reserved = 0
        while passed < len(self.waiting):
            sequence = self.waiting[passed]
            ahead = [other for other, rank in ranks.items() if rank < sequence.rank]
            if self._pool.slots_needed(ahead) + passed >= self._width:
                self._note(passed, "slot")
                self.blocked = not passed
                return
            if _backlog(ahead) >= self._limits.batch_tokens:
                self._note(passed, "prefill")
                return
            match = self._pool.match(sequence)
            if computing := self._prefixes.worth_waiting(sequence, match):
                self._note(passed, "prefix")
                owner, length = computing
                ranks[owner] = min(ranks[owner], sequence.rank)
                passed += 1
                reserved += self._budget.demand(sequence, length)
                continue
            if not self._budget.fits(sequence, match, ahead, reserved):
                self._note(passed, "cells")
                # A prefix that is still being computed may yet make it fit.
                self.blocked = not passed and not _backlog(ahead)
                return
            while len(ranks) > len(ahead) and (
                self._pool.slots_needed(ranks) + passed >= self._width
                or not self._budget.fits(sequence, match, ranks, reserved)
            ):
                last = max(ranks, key=ranks.__getitem__)
                del ranks[last]
                self.preempt(last)
            self._start(passed, match, ranks, skipped=[])

    def _admit_cached(self, ranks: Ranks) -> None:
        """Starts sequences whose prefix has just been computed, if that preempts no other.

        Their tails then attend over it together, and they decode while other prompts prefill.
        """
        skipped: list[Sequence] = []
        reserved = 0
        for sequence in self.waiting[:LOOKAHEAD]:
            if self._pool.slots_needed(ranks) + len(skipped) >= self._width:
                return
            match = self._pool.match(sequence)
            cached = self._prefixes.may_overtake(sequence, match, skipped)
            if cached and not self._prefixes.worth_waiting(sequence, match):
                if not self._budget.fits(sequence, match, ranks, reserved):
                    return
                self._start(len(skipped), match, ranks, skipped)
            else:
                skipped.append(sequence)
                reserved += self._budget.demand(sequence, match.length)

    def _start(self, place: int, match: Match, ranks: Ranks, skipped: list[Sequence]) -> None:
        sequence = self._dequeue(place)
        prefilling = [s for s in ranks if len(s.tokens) - s.computed > 1 and not s.favoured]
        sequence.favoured = self._prefixes.may_overtake(sequence, match, prefilling)
        for other in skipped + prefilling if sequence.favoured else skipped:
            other.overtaken += 1
        self._pool.acquire(sequence, match)
        self._prefixes.plan_checkpoints(sequence, islice(self.waiting, LOOKAHEAD))
        ranks[sequence] = sequence.rank

    def _dequeue(self, place: int) -> Sequence:
        self._note(place, None)
        self.blocked = False
        return self.waiting.pop(place)

    def _place(self, sequence: Sequence) -> int:
        return bisect_left(self.waiting, sequence.rank, key=_by_rank)

    def _note(self, place: int, holdup: Holdup | None) -> None:
        if place == 0:
            self.holdup = holdup


def _backlog(sequences: list[Sequence]) -> int:
    """Prompt tokens still to compute. Starting more than a batch's worth only pins cells."""
    return sum([len(s.tokens) - s.computed for s in sequences]) - len(sequences)
