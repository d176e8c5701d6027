"""Makes text: each step is plan, execute, commit and sample."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from slotwise.engine.core.limits import Limits
from slotwise.engine.core.scheduler import Scheduler
from slotwise.engine.core.sequence import Sequence
from slotwise.engine.core.step import DecodeError, Plan
from slotwise.engine.outbox import CANCELLED, Outbox
from slotwise.engine.prober import Prober
from slotwise.engine.request_state import Generation
from slotwise.engine.sampling import Sampler
from slotwise.llama.context import Context
from slotwise.llama.tokenizer import Tokenizer
from slotwise_protocol.errors import ErrorCode, Problem, SlotwiseError
from slotwise_protocol.messages import Failed, Finished, Score, Started, Stats

_NO_LOGITS = Problem(
    ErrorCode.DECODE_FAILED, "the model gave no usable logits: its weights may be damaged"
)
# Scores need logits that the sampler has not touched, and this bounds the copy.
_SCORED_ROWS = 32
# For one request in one step, so that a long literal holds no one up and floods no reader.
_FORCED_TOKENS = 256


class Generator:
    def __init__(
        self, context: Context, limits: Limits, tokenizer: Tokenizer, outbox: Outbox
    ) -> None:
        self._context = context
        self._scheduler = Scheduler(limits)
        self._sampler = Sampler(tokenizer.size, sorted(tokenizer.end_tokens), tokenizer.suppressed)
        self._prober = Prober(self._scheduler.pool)
        self._last_step_failed = False
        self._outbox = outbox
        self._generations: dict[int, Generation] = {}
        self._steps = self._computed_tokens = self._cached_tokens = self._generated_tokens = 0

    def __len__(self) -> int:
        return len(self._generations)

    def add(self, generation: Generation) -> None:
        try:
            if generation.unfinished:
                self._scheduler.submit(list(generation.unfinished))
        except SlotwiseError as refusal:
            self._outbox.append(Failed(generation.id, refusal.problem))
        else:
            self._generations[generation.id] = generation
            self._finish_if_done(generation)

    def cancel(self, request_id: int) -> None:
        self._fail(request_id, CANCELLED)

    def step(self) -> None:
        # After a failure, a sequence must get to run alone, or it could never be blamed.
        if self._prober and not self._scheduler.waiting and not self._last_step_failed:
            self._prober.start_helpers()
        plan = self._scheduler.plan()
        self._announce(plan)
        before_s = self._context.decode_s
        try:
            logits = self._context.execute(plan.operations, plan.runs)
        except DecodeError as error:
            self._last_step_failed = True
            if hopeless := self._scheduler.recover(plan, error.damaged):
                self._fail(hopeless.request.id, Problem(ErrorCode.DECODE_FAILED, str(error)))
        else:
            self._last_step_failed = False
            rows = self._score(plan, logits)
            self._scheduler.commit(plan, self._context.decode_s - before_s)
            self._steps += 1
            self._computed_tokens += sum(len(run.tokens) for run in plan.runs)
            self._sample(rows, logits)
            self._advance_searches()
        self._prober.end_helpers()

    def stats(self) -> Stats:
        pool = self._scheduler.pool
        running_cells = pool.cells_held(pool.running)
        return Stats(
            running=len(pool.running),
            waiting=len(self._scheduler.waiting),
            cached_slots=len(pool.cached),
            running_cells=running_cells,
            cached_cells=pool.ledger.used - running_cells,
            shared_cells=pool.ledger.shared_cells(set(pool.running.values())),
            waiting_for=self._scheduler.holdup,
            steps=self._steps,
            computed_tokens=self._computed_tokens,
            cached_tokens=self._cached_tokens,
            generated_tokens=self._generated_tokens,
            preemptions=self._scheduler.preemptions,
            decode_s=self._context.decode_s,
        )

    def _announce(self, plan: Plan) -> None:
        """Sent before the decode, so that a crash in it can be laid at the right doors."""
        for sequence, run in zip(plan.sequences, plan.runs, strict=True):
            generation = self._generations[sequence.request.id]
            if not generation.started:
                generation.started = True
                cached_tokens = min(run.position, len(sequence.request.prompt))
                self._cached_tokens += cached_tokens
                self._outbox.append(Started(generation.id, cached_tokens))
                self._outbox.extend(generation.opening())
        self._outbox.flush()

    def _score(self, plan: Plan, logits: NDArray[np.float32]) -> dict[Sequence, int]:
        """Takes the rows of prompts and probes. Returns each sequence's first row to sample."""
        if len(logits) == len(plan.sampling) and not self._prober:
            return {sequence: row for row, sequence in enumerate(plan.sampling)}
        start, rows = 0, {}
        for sequence, run in zip(plan.sequences, plan.runs, strict=True):
            first = run.end - run.outputs
            count = min(run.outputs, len(sequence.tokens) - 1 - first)
            if sequence.stem:
                count = run.outputs
                self._prober.learn(sequence, first, logits[start : start + count])
            elif count:
                generation = self._generations[sequence.request.id]
                self._outbox.append(generation.scored(first, logits[start : start + count]))
                self._outbox.flush()
            if count < run.outputs:
                rows[sequence] = start + count
            start += run.outputs
        return rows

    def _sample(self, rows: dict[Sequence, int], logits: NDArray[np.float32]) -> None:
        """A sequence whose token is the one drafted for it goes on to its next row."""
        broken = {}
        while rows := {
            sequence: row
            for sequence, row in rows.items()
            if not (sequence.request.probes and self._begins_search(sequence, logits[row]))
        }:
            chosen = logits if len(rows) == len(logits) else logits[list(rows.values())]
            following = {}
            for owner, sequence, token, score in self._draw(tuple(rows), chosen):
                try:
                    if token is None:
                        raise SlotwiseError.of(_NO_LOGITS)
                    if self._take(owner, sequence, token, score):
                        following[sequence] = rows[sequence] + 1
                    elif owner.guided:
                        self._take_forced(owner, sequence)
                except SlotwiseError as error:
                    broken[owner.id] = error.problem
            rows = following
        for request_id, problem in broken.items():
            self._fail(request_id, problem)

    def _begins_search(self, sequence: Sequence, logits: NDArray[np.float32]) -> bool:
        search = self._generations[sequence.request.id].search(sequence, logits, self._sampler)
        if search:
            self._prober.begin(sequence, search, logits)
        return search is not None

    def _advance_searches(self) -> None:
        for sequence, label in self._prober.advance():
            owner = self._generations[sequence.request.id]
            if label is None:
                self._fail(owner.id, _NO_LOGITS)
                continue
            delta = owner.conclude(sequence, label)
            self._scheduler.remove(sequence)
            self._outbox.append(delta)
            self._generated_tokens += len(delta.tokens)
            self._finish_if_done(owner)

    def _take(self, owner: Generation, sequence: Sequence, token: int, score: Score | None) -> bool:
        words, stops = owner.read(sequence, token)
        drafted = self._scheduler.advance(sequence, token, stops)
        self._outbox.append(owner.delta(sequence, words, score))
        self._generated_tokens += 1
        self._finish_if_done(owner)
        return drafted

    def _take_forced(self, owner: Generation, sequence: Sequence) -> None:
        """A token that a grammar forces needs no logits. The next batch computes a run of them."""
        for _ in range(4 + _FORCED_TOKENS // (1 + len(owner.unfinished))):
            if sequence.finish_reason or (token := owner.forced(sequence)) is None:
                return
            self._take(owner, sequence, token, None)

    def _draw(
        self, sequences: tuple[Sequence, ...], logits: NDArray[np.float32]
    ) -> Iterator[tuple[Generation, Sequence, int | None, Score | None]]:
        pairs = [(self._generations[sequence.request.id], sequence) for sequence in sequences]
        scoring = any(owner.wants_scores for owner, _ in pairs)
        size = _SCORED_ROWS if scoring else max(1, len(pairs))
        for start in range(0, len(pairs), size):
            part, raw = pairs[start : start + size], logits[start : start + size]
            rows = [owner.row(sequence) for owner, sequence in part]
            tokens = self._sampler.sample(raw.copy() if scoring else raw, rows)
            for index, ((owner, sequence), token) in enumerate(zip(part, tokens, strict=True)):
                scores = owner.wants_scores and token is not None
                yield (
                    owner,
                    sequence,
                    token,
                    owner.score(raw[index], token or 0) if scores else None,
                )

    def _finish_if_done(self, generation: Generation) -> None:
        if not generation.unfinished:
            del self._generations[generation.id]
            self._outbox.append(Finished(generation.id))

    def _fail(self, request_id: int, problem: Problem) -> None:
        if generation := self._generations.pop(request_id, None):
            for sequence in generation.unfinished:
                self._scheduler.remove(sequence)
                self._prober.forget(sequence)
            self._outbox.append(Failed(request_id, problem))
