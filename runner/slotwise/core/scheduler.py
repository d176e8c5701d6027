"""Turns the queue into steps.

Invariants:
- One order, by rank, decides admission and preemption. A sequence keeps its rank for life.
  Only one whose prefix is resident may overtake, and each is overtaken a bounded number of times.
- The first runnable sequence is never preempted and always fits, as no window exceeds the pool.
- A plan's runs fit in the cells that are free after its operations.
- A plan with runs is followed at once by `recover`, or by `commit` and its calls of `advance`.
"""

from bisect import bisect_left, insort
from itertools import count, islice
from operator import attrgetter

from slotwise.core.admission import Admission
from slotwise.core.ledger import Match
from slotwise.core.limits import Limits
from slotwise.core.pool import Pool
from slotwise.core.prefixes import Prefixes
from slotwise.core.sequence import Rank, Sequence
from slotwise.core.shaping import Shaper
from slotwise.core.step import Plan
from slotwise_protocol.errors import SlotwiseError
from slotwise_protocol.messages import Holdup

# A sequence fails after this many failed decodes in a row with the pool to itself.
MAX_FAILURES = 3
# How many waiting sequences are searched for prefixes in common with running ones.
LOOKAHEAD = 64

_by_rank = attrgetter("rank")


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.pool = Pool(limits)
        self.waiting: list[Sequence] = []
        self.preemptions = 0
        # What admission last stopped at.
        self.holdup: Holdup | None = None
        self._admission = Admission(limits, self.pool)
        self._prefixes = Prefixes(limits, self.pool)
        self._shaper = Shaper(limits, self.pool)
        self._arrivals = count()
        self._queued_tokens = 0
        # Nothing has come, gone or shrunk since the first who waits was found not to fit.
        self._blocked = False
        self._prompt_came_in = False
        # How many may run at once. It is below its most only after a failed decode.
        self._width = self._most_width = limits.slots - limits.spare_slots

    def __len__(self) -> int:
        return len(self.waiting) + len(self.pool.running)

    def submit(self, sequences: list[Sequence]) -> None:
        """Queues all the choices of one request, or none."""
        request = sequences[0].request
        assert request.window <= self.limits.cells
        tokens = len(request.prompt) * len(sequences)
        if len(self) and (
            len(self) + len(sequences) > self.limits.queue_sequences
            or self._queued_tokens + tokens > self.limits.queue_tokens
        ):
            raise SlotwiseError.queue_full()
        self._queued_tokens += tokens
        self._blocked = False
        arrival = next(self._arrivals)
        aged = arrival + request.priority * self.limits.aging_arrivals
        for sequence in sequences:
            sequence.rank = (aged, arrival, sequence.choice)
            insort(self.waiting, sequence, key=_by_rank)

    def remove(self, sequence: Sequence) -> None:
        """Takes a sequence out, whether it waits or runs."""
        if sequence in self.pool.running:
            self.pool.release(sequence)
            self._width = min(2 * self._width, self._most_width)
        else:
            del self.waiting[bisect_left(self.waiting, sequence.rank, key=_by_rank)]
        self._queued_tokens -= len(sequence.request.prompt)
        self._blocked = False

    def plan(self) -> Plan:
        ranks = {sequence: sequence.rank for sequence in self.pool.running}
        if not self._blocked:
            self._admit(ranks)
        if self._prompt_came_in:
            self._prompt_came_in = False
            self._admit_resident(ranks)
        self.pool.evict(self.limits.cells - self.limits.cache_cells)
        order = sorted(ranks, key=ranks.__getitem__)
        runs = self._shaper.shape(order)
        while not self.pool.evict(sum([len(run.tokens) for run in runs.values()])):
            assert len(order) > 1, "the ledger miscounts, or one sequence alone would fit"
            self._preempt(order.pop())
            runs = self._shaper.shape(order)
        sequences = tuple(sorted(runs, key=self.pool.running.__getitem__))
        return Plan(
            self.pool.ledger.take_operations(),
            tuple(map(runs.__getitem__, sequences)),
            sequences,
            sampling=tuple(
                [s for s in sequences if s.computed + len(runs[s].tokens) >= len(s.tokens)]
            ),
        )

    def commit(self, plan: Plan, took_s: float | None = None) -> None:
        """Takes in a decoded batch. Each sampling sequence must then be advanced or removed."""
        self._shaper.charge(took_s)
        for sequence, run in zip(plan.sequences, plan.runs, strict=True):
            self.pool.extend(sequence, run.tokens)
            if len(run.tokens) > 1 and not sequence.favoured and not sequence.output:
                self._prompt_came_in |= sequence.computed == len(sequence.tokens)
            if sequence.request.scores_from is not None:
                sequence.request.note_scored(sequence.computed)
            if sequence.checkpoints and sequence.checkpoints[0] == run.end:
                del sequence.checkpoints[0]
                self.pool.checkpoint(sequence)

    def advance(self, sequence: Sequence, token: int, stops: bool) -> bool:
        """Appends a token. True if that was its draft, so that it must be advanced once more."""
        length, shifts = len(sequence.tokens), sequence.shifts
        drafted = self.pool.token_at(sequence, length)
        sequence.append(token, stops)
        if sequence.shifts > shifts:
            # The tail is computed again: moving cells in place corrupts some models.
            self.pool.rewind(sequence, sequence.request.keep)
            self._blocked = False
        elif drafted == token and not sequence.finish_reason:
            return True
        elif drafted is not None:
            self.pool.rewind(sequence, length)
        if sequence.finish_reason:
            self._admission.learn(sequence)
            self.remove(sequence)
        return False

    def recover(self, plan: Plan, damaged: bool) -> Sequence | None:
        """Makes room after a failed decode. Returns a sequence that cannot run even alone.

        Halving the width until something ends also isolates a sequence that causes the failures.
        """
        if damaged:
            for sequence in plan.sequences:
                self.pool.rewind(sequence, 0)
        order = sorted(self.pool.running, key=_by_rank)
        self._width = (len(order) + 1) // 2
        for sequence in order[self._width :]:
            self._preempt(sequence)
        self.pool.evict(self.limits.cells)
        if len(order) == 1:
            order[0].failures += 1
        return order[0] if order[0].failures >= MAX_FAILURES else None

    def _admit(self, ranks: dict[Sequence, Rank]) -> None:
        """Starts waiting sequences in order, and keeps `ranks` as those of the running ones."""
        # Those who wait for a prefix hold nothing, but no later one may crowd them out.
        passed = reserved = 0
        while passed < len(self.waiting):
            sequence = self.waiting[passed]
            ahead = [other for other, rank in ranks.items() if rank < sequence.rank]
            if len(ahead) + passed >= self._width:
                self._blocked, self.holdup = not passed, "prefix" if passed else "slot"
                return
            if self._backlog(ahead) >= self.limits.batch_tokens:
                self.holdup = "prefix" if passed else "prefill"
                return
            match = self.pool.match(sequence)
            if computing := self._prefixes.worth_waiting(sequence, match):
                owner, length = computing
                ranks[owner] = min(ranks[owner], sequence.rank)
                passed, self.holdup = passed + 1, "prefix"
                reserved += self._admission.demand(sequence, length)
                continue
            if not self._admission.fits(sequence, match, ahead, reserved):
                # A prefix that is still being computed may yet make it fit.
                self._blocked = not passed and not self._backlog(ahead)
                self.holdup = "prefix" if passed else "cells"
                return
            while len(ranks) > len(ahead) and (
                len(ranks) + passed >= self._width
                or not self._admission.fits(sequence, match, ranks, reserved)
            ):
                last = max(ranks, key=ranks.__getitem__)
                del ranks[last]
                self._preempt(last)
            self._start(passed, match, ranks, skipped=[])

    def _admit_resident(self, ranks: dict[Sequence, Rank]) -> None:
        """Starts those whose prefix has just come in, where that takes no one's slot or cells.

        Their tails then attend over it together, and they decode while other prompts prefill.
        """
        skipped: list[Sequence] = []
        reserved = 0
        for sequence in self.waiting[:LOOKAHEAD]:
            if len(ranks) + len(skipped) >= self._width:
                return
            match = self.pool.match(sequence)
            if self._prefixes.may_overtake(sequence, match, skipped):
                if not self._admission.fits(sequence, match, ranks, reserved):
                    return
                self._start(len(skipped), match, ranks, skipped)
            else:
                skipped.append(sequence)
                reserved += self._admission.demand(sequence, match.length)

    def _start(
        self, place: int, match: Match, ranks: dict[Sequence, Rank], skipped: list[Sequence]
    ) -> None:
        sequence = self.waiting.pop(place)
        slow = [s for s in ranks if len(s.tokens) - s.computed > 1 and not s.favoured]
        sequence.favoured = self._prefixes.may_overtake(sequence, match, slow)
        for other in skipped + slow * sequence.favoured:
            other.overtaken += 1
        self.pool.acquire(sequence, match)
        self._prefixes.foresee(sequence, islice(self.waiting, LOOKAHEAD))
        ranks[sequence] = sequence.rank

    def _backlog(self, sequences: list[Sequence]) -> int:
        """Prompt tokens still to compute. Starting more than a batch's worth only pins cells."""
        return sum([len(s.tokens) - s.computed for s in sequences]) - len(sequences)

    def _preempt(self, sequence: Sequence) -> None:
        self.pool.release(sequence)
        sequence.checkpoints.clear()
        insort(self.waiting, sequence, key=_by_rank)
        self.preemptions += 1
        self._blocked, self.holdup = False, "cells"
