"""Turns the queue into steps.

Invariants:
- A sequence keeps its rank for life.
- The first runnable sequence is never preempted and always fits, as no window exceeds the pool.
- A plan's runs fit in the cells that are free after its operations.
- A plan with runs is followed at once by `recover`, or by `commit` and its calls of `advance`.
"""

import sys
from itertools import count

from slotwise.engine.core.admission import Admission
from slotwise.engine.core.limits import Limits
from slotwise.engine.core.pool import Pool
from slotwise.engine.core.sequence import Sequence
from slotwise.engine.core.shaping import Shaper
from slotwise.engine.core.step import StepPlan
from slotwise_protocol.errors import SlotwiseError
from slotwise_protocol.messages import Holdup

# A sequence fails after this many failed decodes in a row with the pool to itself.
MAX_FAILURES = 3
# More urgent streams get this many steps between two batches of embeddings.
URGENT_STEPS = 32


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.pool = Pool(limits)
        self._admission = Admission(limits, self.pool)
        self.waiting = self._admission.waiting
        self._shaper = Shaper(limits, self.pool)
        self._arrivals = count()
        self._queued_tokens = self._steps_since_turn = 0

    def __len__(self) -> int:
        return len(self.waiting) + len(self.pool.running)

    @property
    def holdup(self) -> Holdup | None:
        """Why the first in the queue was left out of the last plan, if that is known."""
        return self._admission.holdup

    @property
    def preemptions(self) -> int:
        return self._admission.preemptions

    def streams(self) -> list[Sequence]:
        """The running sequences that have begun to give tokens."""
        return [sequence for sequence in self.pool.running if sequence.output]

    def arrive(self, priority: int) -> tuple[int, int]:
        """The rank of work that comes now, and its number in order of arrival."""
        arrival = next(self._arrivals)
        return self.limits.aged(priority, arrival), arrival

    def take_turn(self, rank: int, priority: int) -> int:
        """How many tokens a batch of embeddings with this rank may have now, or 0.

        Like a prompt, it waits for the prompts ahead of it, and is cut to what streams can bear.
        """
        streams = self.streams()
        prompts = [*self.waiting[:1], *(s for s in self.pool.running if not s.output)]
        outranked = any(stream.request.priority < priority for stream in streams)
        if any(prompt.rank[0] < rank for prompt in prompts) or (
            outranked and self._steps_since_turn < URGENT_STEPS
        ):
            return 0
        self._steps_since_turn = 0
        return self._shaper.bearable_tokens(streams) if streams else sys.maxsize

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
        aged, arrival = self.arrive(request.priority)
        for sequence in sequences:
            sequence.rank = (aged, arrival, sequence.choice)
            self._admission.enqueue(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Takes a sequence out, whether it waits or runs."""
        self._admission.remove(sequence)
        self._queued_tokens -= len(sequence.request.prompt)

    def plan(self) -> StepPlan:
        order = self._admission.admit()
        self.pool.evict(self.limits.cells - self.limits.cache_cells)
        runs = self._shaper.shape(order)
        while not self.pool.evict(sum([len(run.tokens) for run in runs.values()])):
            assert len(order) > 1, "the ledger miscounts, or one sequence alone would fit"
            self._admission.preempt(order.pop())
            runs = self._shaper.shape(order)
        sequences = tuple(sorted(runs, key=self.pool.running.__getitem__))
        return StepPlan(
            self.pool.ledger.take_operations(),
            tuple(map(runs.__getitem__, sequences)),
            sequences,
            sampling=tuple(
                [s for s in sequences if s.computed + len(runs[s].tokens) >= len(s.tokens)]
            ),
        )

    def commit(self, plan: StepPlan, took_s: float | None = None) -> None:
        """Takes in a decoded batch. Each sampling sequence must then be advanced or removed."""
        self._shaper.charge(took_s)
        self._steps_since_turn += 1
        for sequence, run in zip(plan.sequences, plan.runs, strict=True):
            self.pool.extend(sequence, run.tokens)
            if not sequence.output and sequence.computed == len(sequence.tokens):
                self._admission.prompt_came_in = True
            if sequence.request.scores_from is not None:
                sequence.request.note_scored(sequence.computed)
            if sequence.checkpoints and sequence.checkpoints[0] == run.end:
                del sequence.checkpoints[0]
                self.pool.checkpoint(sequence)
                self._admission.prompt_came_in = True

    def advance(self, sequence: Sequence, token: int, stops: bool) -> bool:
        """Appends a token. True if that was its draft, so that it must be advanced once more."""
        length, shifts = len(sequence.tokens), sequence.shifts
        drafted = self.pool.token_at(sequence, length)
        sequence.append(token, stops)
        if sequence.shifts > shifts:
            # The tail is computed again: moving cells in place corrupts some models.
            self.pool.rewind(sequence, sequence.request.keep)
            self._admission.blocked = False
        elif drafted == token and not sequence.finish_reason:
            return True
        elif drafted is not None:
            self.pool.rewind(sequence, length)
        if sequence.finish_reason:
            self.remove(sequence)
        return False

    def recover(self, plan: StepPlan, damaged: bool) -> Sequence | None:
        """Makes room after a failed decode. Returns a sequence that cannot run even alone.

        Halving the width until something ends also isolates a sequence that causes the failures.
        """
        if damaged:
            for sequence in plan.sequences:
                self.pool.rewind(sequence, 0)
        alone = len(self.pool.running) == 1
        self._admission.halve()
        self.pool.evict(self.limits.cells)
        if not alone:
            return None
        (sequence,) = self.pool.running
        sequence.failures += 1
        return sequence if sequence.failures >= MAX_FAILURES else None
