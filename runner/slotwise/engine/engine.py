"""The step loop: plan, execute, commit and sample. It waits for work and for the backend alone."""

from collections.abc import Callable
from queue import SimpleQueue
from typing import NoReturn

from slotwise.engine.backend import Backend, StepOutput
from slotwise.engine.core.scheduler import Scheduler
from slotwise.engine.core.sequence import Sequence
from slotwise.engine.core.step import DecodeError, StepPlan
from slotwise.engine.embeddings import EmbeddingInput, EmbeddingQueue
from slotwise.engine.labels import Prober
from slotwise.engine.request_state import RequestState
from slotwise.engine.threads import Stopwatch
from slotwise_protocol.errors import ErrorCode, Problem, SlotwiseError
from slotwise_protocol.messages import (
    Advanced,
    Cancel,
    Event,
    Failed,
    Finished,
    Score,
    Started,
    Stats,
)

Send = Callable[[list[Event]], None]
Submission = RequestState | EmbeddingInput

CANCELLED = Problem(ErrorCode.CANCELLED, "the request was cancelled")
_NO_LOGITS = Problem(
    ErrorCode.DECODE_FAILED, "the model gave no usable logits: its weights may be damaged"
)
# For one request in one step, so that a long literal holds no one up and floods no reader.
_FORCED_TOKENS = 256


class Engine:
    def __init__(self, backend: Backend, send: Send) -> None:
        self.inbox: SimpleQueue[Submission | Cancel] = SimpleQueue()
        self.scheduler = Scheduler(backend.limits)
        self.stats = Stats()
        self.stopwatch = Stopwatch()
        self._backend = backend
        self._send = send
        self._requests: dict[int, RequestState] = {}
        self._embeddings = EmbeddingQueue(backend.embedding_limits, self.scheduler)
        self._prober = Prober(self.scheduler.pool)
        # A step's events leave in one frame.
        self._outbox: list[Event] = []
        self._last_step_failed = False
        self._steps = self._computed_tokens = self._cached_tokens = self._generated_tokens = 0
        self._decode_s = 0.0

    @property
    def busy(self) -> bool:
        return bool(self._requests or self._embeddings)

    def run_forever(self) -> NoReturn:
        while True:
            if not self.busy:
                self.obey(self.inbox.get())
            with self.stopwatch:
                self.step()

    def step(self) -> None:
        for _ in range(self.inbox.qsize()):
            self.obey(self.inbox.get())
        embedded = self._embeddings and self._embed()
        # Prompts wait for embeddings that are ahead of them. Streams never do.
        if self._requests and (not embedded or self.scheduler.streams()):
            self._generate()
        self.stats = self._count()
        if not self.busy:
            # Whoever hears that the last request ended must not see it as running.
            self._outbox.insert(0, self.stats)
        self._flush()

    def obey(self, command: Submission | Cancel) -> None:
        try:
            if isinstance(command, Cancel):
                self._fail(command.id, CANCELLED)
            elif isinstance(command, EmbeddingInput):
                self._embeddings.submit(command)
            else:
                if command.unfinished:
                    self.scheduler.submit(list(command.unfinished))
                self._requests[command.id] = command
                self._finish_if_done(command)
        except SlotwiseError as refusal:
            self._outbox.append(Failed(command.id, refusal.problem))

    def _embed(self) -> bool:
        """Returns whether it was their turn."""
        if not (batch := self._embeddings.plan()):
            return False
        for item in batch:
            if not item.started:
                item.started = True
                self._outbox.append(Started(item.id, cached_tokens=0))
        self._flush()
        try:
            vectors = self._backend.embed(list(batch.values()))
        except DecodeError as error:
            if hopeless := self._embeddings.recover(batch):
                self._fail(hopeless.id, Problem(ErrorCode.DECODE_FAILED, str(error)))
            return True
        for (item, run), vector in zip(batch.items(), vectors, strict=True):
            if run.end == len(item.tokens):
                self._embeddings.pop(item.id)
                self._outbox.append(item.reply(vector))
        return True

    def _generate(self) -> None:
        # After a failure, a sequence must get to run alone, or it could never be blamed.
        if self._prober.searches and not self.scheduler.waiting and not self._last_step_failed:
            self._prober.start_helpers()
        plan = self.scheduler.plan()
        self._announce(plan)
        try:
            output = self._backend.execute(plan.operations, plan.runs)
        except DecodeError as error:
            self._last_step_failed = True
            if hopeless := self.scheduler.recover(plan, error.damaged):
                self._fail(hopeless.request.id, Problem(ErrorCode.DECODE_FAILED, str(error)))
        else:
            self._last_step_failed = False
            rows = self._score(plan, output)
            self.scheduler.commit(plan, output.decode_s)
            self._steps += 1
            self._decode_s += output.decode_s
            self._computed_tokens += sum([len(run.tokens) for run in plan.runs])
            self._sample(rows, output)
            if self._prober.searches:
                self._advance_searches()
        self._prober.end_helpers()

    def _announce(self, plan: StepPlan) -> None:
        """Sent before the decode, so that the supervisor knows whom to suspect if it crashes."""
        for sequence, run in zip(plan.sequences, plan.runs, strict=True):
            state = self._requests[sequence.request.id]
            if not state.started:
                state.started = True
                cached_tokens = min(run.position, len(sequence.request.prompt))
                self._cached_tokens += cached_tokens
                self._outbox += Started(state.id, cached_tokens), *state.first_prompt_score()
        self._flush()

    def _score(self, plan: StepPlan, output: StepOutput) -> dict[Sequence, int]:
        """Reads the rows of prompts and probes. Returns each sequence's first row to sample."""
        if (
            sum([run.outputs for run in plan.runs]) == len(plan.sampling)
            and not self._prober.searches
        ):
            return {sequence: row for row, sequence in enumerate(plan.sampling)}
        start, rows = 0, {}
        for sequence, run in zip(plan.sequences, plan.runs, strict=True):
            if not run.outputs:
                continue
            position = run.end - run.outputs
            count = min(run.outputs, len(sequence.tokens) - 1 - position)
            if sequence.stem:
                count = run.outputs
                self._prober.learn(sequence, position, output, range(start, start + count))
            elif count:
                state = self._requests[sequence.request.id]
                self._outbox.append(state.scored(position, output, range(start, start + count)))
                self._flush()
            if count < run.outputs:
                rows[sequence] = start + count
            start += run.outputs
        return rows

    def _sample(self, rows: dict[Sequence, int], output: StepOutput) -> None:
        """A sequence whose token is the one drafted for it goes on to its next row."""
        broken = {}
        while rows := {
            sequence: row
            for sequence, row in rows.items()
            if not (sequence.request.probes and self._begins_search(sequence, output, row))
        }:
            owners = [(self._requests[sequence.request.id], sequence) for sequence in rows]
            states = [state.sampling(sequence) for state, sequence in owners]
            keep = any(state.wants_scores for state, _ in owners)
            tokens, following = output.sample(list(rows.values()), states, keep), {}
            for (state, sequence), token in zip(owners, tokens, strict=True):
                try:
                    if token is None:
                        raise SlotwiseError.of(_NO_LOGITS)
                    row = rows[sequence]
                    score = state.score(output, row, token) if state.wants_scores else None
                    if self._take(state, sequence, token, score):
                        following[sequence] = row + 1
                    elif state.constrained:
                        self._take_forced(state, sequence)
                except SlotwiseError as error:
                    broken[state.id] = error.problem
            rows = following
        for request_id, problem in broken.items():
            self._fail(request_id, problem)

    def _take(
        self, state: RequestState, sequence: Sequence, token: int, score: Score | None
    ) -> bool:
        """Returns whether the token was the one drafted."""
        parsed, stops = state.parse(sequence, token)
        drafted = self.scheduler.advance(sequence, token, stops)
        text, reasoning, calls = parsed
        if sequence.finish_reason or score or reasoning or calls:
            self._outbox.append(state.delta(sequence, parsed, score))
        else:
            self._add_row(state.id, sequence.choice, token, text)
        self._generated_tokens += 1
        self._finish_if_done(state)
        return drafted

    def _add_row(self, request_id: int, choice: int, token: int, text: str) -> None:
        if not self._outbox or not isinstance(rows := self._outbox[-1], Advanced):
            self._outbox.append(rows := Advanced([], [], [], []))
        rows.ids.append(request_id)
        rows.choices.append(choice)
        rows.tokens.append(token)
        rows.texts.append(text)

    def _take_forced(self, state: RequestState, sequence: Sequence) -> None:
        """A token that a grammar forces needs no logits. The next batch computes a run of them."""
        for _ in range(4 + _FORCED_TOKENS // (1 + len(state.unfinished))):
            if sequence.finish_reason or (token := state.forced(sequence)) is None:
                return
            self._take(state, sequence, token, None)

    def _begins_search(self, sequence: Sequence, output: StepOutput, row: int) -> bool:
        if search := self._requests[sequence.request.id].search(sequence, output, row):
            self._prober.begin(sequence, search, output, row)
        return search is not None

    def _advance_searches(self) -> None:
        for sequence, label in self._prober.advance():
            state = self._requests[sequence.request.id]
            if label is None:
                self._fail(state.id, _NO_LOGITS)
                continue
            delta = state.conclude(sequence, label)
            self.scheduler.remove(sequence)
            self._outbox.append(delta)
            self._generated_tokens += len(delta.tokens)
            self._finish_if_done(state)

    def _finish_if_done(self, state: RequestState) -> None:
        if not state.unfinished:
            del self._requests[state.id]
            self._outbox.append(Finished(state.id))

    def _fail(self, request_id: int, problem: Problem) -> None:
        if state := self._requests.pop(request_id, None):
            for sequence in state.unfinished:
                self.scheduler.remove(sequence)
                self._prober.forget(sequence)
        if state or self._embeddings.pop(request_id):
            self._outbox.append(Failed(request_id, problem))

    def _flush(self) -> None:
        if self._outbox:
            self._send(self._outbox)
            self._outbox = []

    def _count(self) -> Stats:
        scheduler, pool = self.scheduler, self.scheduler.pool
        running_cells = pool.cells_held(pool.running)
        return Stats(
            running=len(pool.running),
            waiting=len(scheduler.waiting) + len(self._embeddings),
            cached_slots=len(pool.cached),
            running_cells=running_cells,
            cached_cells=pool.ledger.used - running_cells,
            shared_cells=pool.ledger.shared_cells(set(pool.running.values())),
            waiting_for=scheduler.holdup,
            steps=self._steps,
            computed_tokens=self._computed_tokens,
            cached_tokens=self._cached_tokens,
            generated_tokens=self._generated_tokens,
            preemptions=scheduler.preemptions,
            decode_s=self._decode_s,
        )
