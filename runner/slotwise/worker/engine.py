"""The step thread. It waits for work and for libllama, and for nothing else."""

from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import NoReturn

from slotwise.core.limits import Limits
from slotwise.core.scheduler import Scheduler
from slotwise.core.step import DecodeError, Plan, Sample
from slotwise.llama.context import Context
from slotwise.llama.sampling import Sampler
from slotwise.llama.tokenizer import Tokenizer
from slotwise.worker.generation import Generation
from slotwise.worker.stopwatch import Stopwatch
from slotwise_protocol.errors import ErrorCode, Problem, SlotwiseError
from slotwise_protocol.messages import Cancel, Event, Failed, Finished, Started, Stats

CANCELLED = Problem(ErrorCode.CANCELLED, "the request was cancelled")
_NO_LOGITS = Problem(
    ErrorCode.DECODE_FAILED, "the model gave no usable logits: its weights may be damaged"
)


class Engine:
    def __init__(
        self,
        context: Context,
        limits: Limits,
        tokenizer: Tokenizer,
        send: Callable[[Sequence[Event]], None],
    ) -> None:
        self.inbox: SimpleQueue[Generation | Cancel] = SimpleQueue()
        self.stats = Stats()
        self.stopwatch = Stopwatch()
        self._context = context
        self._scheduler = Scheduler(limits)
        self._sampler = Sampler(tokenizer.size, sorted(tokenizer.end_tokens), tokenizer.suppressed)
        self._send = send
        self._generations: dict[int, Generation] = {}
        self._events: list[Event] = []
        self._steps = self._computed_tokens = self._cached_tokens = self._generated_tokens = 0

    def run_forever(self) -> NoReturn:
        while True:
            if not self._generations:
                self._obey(self.inbox.get())
            with self.stopwatch:
                self.step()

    def step(self) -> None:
        for _ in range(self.inbox.qsize()):
            self._obey(self.inbox.get())
        plan = self._scheduler.plan()
        self._announce(plan)
        self._flush()
        try:
            self._advance(plan)
        except DecodeError as error:
            if hopeless := self._scheduler.recover(plan, error.damaged):
                self._fail(hopeless.request.id, Problem(ErrorCode.DECODE_FAILED, str(error)))
        self.stats = self._count()
        if not self._generations:
            # Whoever hears that the last request ended must not see it as running.
            self._events.insert(0, self.stats)
        self._flush()

    def _advance(self, plan: Plan) -> None:
        logits = self._context.execute(plan)
        if not plan.runs:
            return
        rows = [
            (self._generations[run.sequence.request.id], run.sequence)
            for run in plan.runs
            if run.samples
        ]
        tokens = self._sampler.sample(logits, [owner.row(sequence) for owner, sequence in rows])
        samples, texts, broken = [], [], set()
        for (owner, sequence), token in zip(rows, tokens, strict=True):
            if token is None:
                broken.add(owner.id)
                continue
            text, stops = owner.read(sequence, token)
            samples.append(Sample(sequence, token, stops))
            texts.append((owner, sequence, text))
        self._scheduler.commit(plan, samples)
        for owner, sequence, text in texts:
            self._events.append(owner.delta(sequence, text))
            self._finish_if_done(owner)
        for request_id in broken:
            self._fail(request_id, _NO_LOGITS)
        self._steps += 1
        self._computed_tokens += sum(len(run.tokens) for run in plan.runs)
        self._generated_tokens += len(samples)

    def _obey(self, command: Generation | Cancel) -> None:
        if isinstance(command, Cancel):
            self._fail(command.id, CANCELLED)
            return
        try:
            if command.unfinished:
                self._scheduler.submit(list(command.unfinished))
        except SlotwiseError as refusal:
            self._events.append(Failed(command.id, refusal.problem))
        else:
            self._generations[command.id] = command
            self._finish_if_done(command)

    def _announce(self, plan: Plan) -> None:
        for run in plan.runs:
            generation = self._generations[run.sequence.request.id]
            if not generation.started:
                generation.started = True
                cached_tokens = min(run.position, len(run.sequence.request.prompt))
                self._cached_tokens += cached_tokens
                self._events.append(Started(generation.id, cached_tokens))

    def _finish_if_done(self, generation: Generation) -> None:
        if not generation.unfinished:
            del self._generations[generation.id]
            self._events.append(Finished(generation.id))

    def _fail(self, request_id: int, problem: Problem) -> None:
        if generation := self._generations.pop(request_id, None):
            for sequence in generation.unfinished:
                self._scheduler.remove(sequence)
            self._events.append(Failed(request_id, problem))

    def _flush(self) -> None:
        if self._events:
            self._send(self._events)
            self._events = []

    def _count(self) -> Stats:
        pool = self._scheduler.pool
        running_cells = pool.cells_held(pool.running)
        return Stats(
            running=len(pool.running),
            waiting=len(self._scheduler.waiting),
            cached_slots=len(pool.cached),
            running_cells=running_cells,
            cached_cells=pool.ledger.used - running_cells,
            steps=self._steps,
            computed_tokens=self._computed_tokens,
            cached_tokens=self._cached_tokens,
            generated_tokens=self._generated_tokens,
            preemptions=self._scheduler.preemptions,
            decode_s=self._context.decode_s,
        )
