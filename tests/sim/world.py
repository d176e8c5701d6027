"""Drives the real scheduler against the fake backend, and checks every step and every answer."""

from array import array
from collections import Counter
from itertools import count

from slotwise.engine.core.scheduler import MAX_FAILURES, Scheduler
from slotwise.engine.core.sequence import Request, Sequence
from slotwise.engine.core.step import DecodeError
from slotwise_protocol.errors import ErrorCode, SlotwiseError
from tests.sim.audit import audit_holdup, audit_ledger, audit_scheduler, audit_sharing
from tests.sim.backend import Backend, attend, draw

# No scenario here needs nearly as many steps.
PATIENCE_STEPS = 20_000


def alone(request, choice):
    """What a request gets with no scheduler at all: its tokens, its reason and its shifts."""
    context, values, output, shifts = list(request.prompt), [], [], 0
    while True:
        for token in context[len(values) :]:
            values.append(attend(values, token))
        token, stops = draw(values[-1], choice, len(output))
        output.append(token)
        context.append(token)
        if stops:
            return output, "stop", shifts
        if len(output) == (request.max_tokens or 10 * request.window):
            return output, "length", shifts
        if len(context) == request.window:
            dropped = (request.window - request.keep) // 2
            if not request.shift or dropped < request.window / 4:
                return output, "length", shifts
            context = context[: request.keep] + context[request.keep + dropped :]
            values, shifts = [], shifts + 1


def scored_alone(request):
    values = []
    for token in request.prompt:
        values.append(attend(values, token))
    return dict(enumerate(values))


class World:
    def __init__(self, limits, random=None):
        """With `random`, steps take random times, which are learnt from, and force tokens."""
        self.scheduler = Scheduler(limits)
        self.backend = Backend(limits)
        self.live = []
        self.finished = []
        self.failed = []
        self.computed_tokens = self.accepted_drafts = 0
        self._random = random
        self._ids = count()
        self._scores = {}
        self._faults_since_token = Counter()

    def submit(self, prompt, n=1, **fields):
        """Returns the request's sequences, or none if the queue refused them."""
        limits = self.scheduler.limits
        fields.setdefault("window", limits.cells)
        request = Request(id=next(self._ids), prompt=array("i", prompt), **fields)
        sequences = [Sequence(request, choice) for choice in range(n)]
        try:
            self.scheduler.submit(sequences)
        except SlotwiseError as refusal:
            assert refusal.code == ErrorCode.QUEUE_FULL and refusal.retry_after_s
            assert len(self.live) + n > limits.queue_sequences
            return []
        assert not self.live or len(self.live) + n <= limits.queue_sequences
        self.live += sequences
        if request.scores_from is not None:
            self._scores[request] = {}
        return sequences

    def cancel(self, sequence):
        self.scheduler.remove(sequence)
        self.live.remove(sequence)

    def force(self, sequence, count):
        """As a grammar does, appends tokens that were not sampled. The last is left to sampling."""
        for token in alone(sequence.request, sequence.choice)[0][len(sequence.output) : -1][:count]:
            self.scheduler.advance(sequence, token, stops=False)

    def step(self, fault=None):
        first = min(self.live, key=lambda sequence: sequence.rank, default=None)
        first_was_running = first in self.scheduler.pool.running
        plan = self.scheduler.plan()
        assert bool(plan.runs) == bool(self.live), "the scheduler idles with work to do"
        assert not first_was_running or first in self.scheduler.pool.running
        audit_holdup(self.scheduler)
        try:
            values = self.backend.execute(plan, fault)
        except DecodeError as error:
            self._recover(plan, error)
        else:
            self._commit(plan, values)
        self._audit()
        return plan

    def drain(self):
        for _ in range(PATIENCE_STEPS):
            if not self.live:
                break
            self.step()
        assert not self.live, "the queue does not drain"
        assert len(self.scheduler) == 0
        assert self.scheduler.pool.evict(self.scheduler.limits.cells)
        self._audit()
        assert not self.backend.cells() and not self.scheduler.pool.ledger.roots

    def flood(self):
        """Keeps urgent requests coming until all that are live now have ended."""
        old = set(self.live)
        for _ in range(PATIENCE_STEPS // 10):
            if old.isdisjoint(self.live):
                return
            while len(self.live) < len(old) + self.scheduler.limits.slots + 1:
                if not self.submit([0], priority=-3, max_tokens=1):
                    break
            self.step()
        raise AssertionError("a request starves")

    def _commit(self, plan, values):
        if not plan.runs:
            return
        for sequence, outputs in values.items():
            if not sequence.output:
                self._scores.get(sequence.request, {}).update(outputs)
        self.scheduler.commit(plan, self._random and self._random.lognormvariate(0, 2))
        self.computed_tokens += sum(len(run.tokens) for run in plan.runs)
        for sequence in plan.sampling:
            self._advance(sequence, values[sequence])
            if self._random and self._random.random() < 0.1:
                self.force(sequence, self._random.randint(1, 8))
            if (scores := self._scores.pop(sequence.request, None)) is not None:
                assert scores == scored_alone(sequence.request), "not its prompt's scores alone"
            self._faults_since_token[sequence] = 0
            if sequence.finish_reason:
                self.live.remove(sequence)
                self.finished.append(sequence)
                got = list(sequence.output), sequence.finish_reason, sequence.shifts
                assert got == alone(sequence.request, sequence.choice), "not its tokens alone"

    def _advance(self, sequence, values):
        while True:
            drawn = draw(values[len(sequence.tokens) - 1], sequence.choice, len(sequence.output))
            if not self.scheduler.advance(sequence, *drawn):
                return
            self.accepted_drafts += 1

    def _recover(self, plan, error):
        self._faults_since_token.update(plan.sequences)
        if hopeless := self.scheduler.recover(plan, error.damaged):
            assert self._faults_since_token[hopeless] >= MAX_FAILURES
            self.cancel(hopeless)
            self.failed.append(hopeless)

    def _audit(self):
        ledger = self.scheduler.pool.ledger
        self.backend.apply(ledger.take_operations())
        audit_ledger(ledger, self.backend)
        audit_sharing(self.scheduler.pool, self.backend)
        audit_scheduler(self.scheduler, self.live)
