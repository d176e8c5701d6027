"""Keeps one model's runner alive, and replays its calls when it is not.

Invariants:
- Every call ends exactly once, with a result or an error.
- A live call is either unsent or sent to the present runner, never both.
"""

import logging
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from typing import Any, Literal, TypeVar

import anyio
from msgspec.structs import replace

from slotwise.placement.shortage import cause_of_shortage, is_on_gpu
from slotwise.settings import RunnerSettings, Setback, Settings
from slotwise.supervisor import blame
from slotwise.supervisor.backlog import Backlog
from slotwise.supervisor.call import Call
from slotwise.supervisor.process import RunnerProcess
from slotwise.supervisor.stream import Stream
from slotwise_protocol.errors import ErrorCode, SlotwiseError
from slotwise_protocol.messages import (
    Cancel,
    Detokenize,
    Detokenized,
    Embed,
    Embedded,
    Event,
    Fatal,
    Finished,
    Hello,
    Ready,
    Reply,
    Stats,
    Terminal,
    Tokenize,
    Tokenized,
)
from slotwise_protocol.request import Options, Prompt, Text, Tokens

State = Literal["loading", "ready", "restarting", "stopped"]
AnyCall = TypeVar("AnyCall", bound=Call)

log = logging.getLogger(__name__)

# By the number of crashes with no progress in between.
BACKOFF_S = (0.0, 0.1, 0.25, 0.5, 1.0, 2.0, 5.0)
MAX_FAILED_LOADS = 5
# More than any plan has steps to shrink by.
MAX_SETBACKS = 32
# A runner that lasted this long was no part of a crash loop.
_STEADY_S = 30.0
_TOTALS = Stats.__struct_fields__[Stats.__struct_fields__.index("steps") :]


class Supervisor:
    def __init__(
        self,
        path: Path,
        settings: Settings,
        on_idle: Callable[[], None] = lambda: None,
        others_bytes: Callable[[], int] = lambda: 0,
    ) -> None:
        """`others_bytes` gives the weights that other runners have mapped at that moment."""
        self.state: State = "loading"
        self.info: Ready | None = None
        self.backlog = Backlog(settings.max_queue)
        self.restarts = 0
        # Why the last runner ended.
        self.last_error: SlotwiseError | None = None
        # Why no runner can be kept up.
        self.failure: SlotwiseError | None = None
        self._on_idle = on_idle
        self._path = path
        self._settings = RunnerSettings.of(settings)
        self._others_bytes = others_bytes
        # A kind of setback that no longer makes the plan smaller.
        self._in_vain: Setback | None = None
        self._process: RunnerProcess | None = None
        self._crashes = 0
        self._ready_at = 0.0
        self._ids = count()
        self._sent: dict[int, Call] = {}
        self._on_trial: set[Call] = set()
        # The ids of calls that have ended here, and that the runner may still be working on.
        self._cancelled: set[int] = set()
        self._stats = self._past = Stats()
        self._loaded = anyio.Event()
        self._stopped = anyio.Event()
        self._stop: SlotwiseError | None = None

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    @property
    def crashes_in_a_row(self) -> int:
        steady = self.state == "ready" and anyio.current_time() - self._ready_at > _STEADY_S
        return 0 if steady else self._crashes

    @property
    def stats(self) -> Stats:
        """The present runner's state, with totals over all its predecessors."""
        totals = {name: getattr(self._stats, name) + getattr(self._past, name) for name in _TOTALS}
        return replace(self._stats, **totals)

    async def run(self) -> None:
        """Runs until it is cancelled, or until no runner can be kept up."""
        try:
            self.failure = await self._keep_alive()
        finally:
            self.stop(self.failure or SlotwiseError(ErrorCode.UNAVAILABLE, "the model was closed"))

    def stop(self, reason: SlotwiseError) -> None:
        """Ends all calls, and refuses later ones. For when `run` has ended or will never begin."""
        self.state, self._stop, self._process = "stopped", self._stop or reason, None
        self._loaded.set()
        self._stopped.set()
        for call in list(self.backlog.calls):
            call.end(SlotwiseError.of(reason.problem))

    async def stopped(self) -> None:
        await self._stopped.wait()

    async def loaded(self) -> Ready:
        await self._loaded.wait()
        if self.info is None:
            self._check_alive()
        assert self.info
        return self.info

    def submit(self, prompt: Prompt, options: Options, streamed: bool = False) -> Stream:
        """Queues a request, even before the model has loaded, or refuses it at once."""
        return self._add(Stream(prompt, options, streamed, self._ended))

    async def embed(self, inputs: Iterable[Text | Tokens], **fields: Any) -> list[Embedded]:
        """Queues all the inputs or none, with these fields of `Embed`. An error names its input."""
        with ExitStack() as calls:
            questions = (Call(Embed(0, prompt, **fields), self._ended) for prompt in inputs)
            queued = [calls.enter_context(self._add(call)) for call in questions]
            vectors: list[Embedded] = []
            for index, call in enumerate(queued):
                try:
                    reply = await call.result()
                except SlotwiseError as error:
                    error.field = f"input[{index}]" if error.field == "input" else error.field
                    raise
                assert isinstance(reply, Embedded)
                vectors.append(reply)
        return vectors

    async def tokenize(self, prompt: Prompt, add_special: bool = True) -> list[int]:
        with self._add(Call(Tokenize(0, prompt, add_special), self._ended)) as call:
            reply = await call.result()
        assert isinstance(reply, Tokenized)
        return reply.ids

    async def detokenize(self, ids: list[int]) -> str:
        with self._add(Call(Detokenize(0, ids), self._ended)) as call:
            reply = await call.result()
        assert isinstance(reply, Detokenized)
        return reply.text

    async def _keep_alive(self) -> SlotwiseError:
        failed_loads = 0
        while True:
            settings = replace(self._settings, others_bytes=self._others_bytes())
            self._process = process = RunnerProcess(self._path, settings, self._receive)
            self.last_error = error = await process.run()
            self._process = None
            if self.state == "ready":
                failed_loads = 0
            if self._shrinks(error):
                log.warning("%s: %s; starting again with a smaller plan", self._path.name, error)
                # The plan was at fault, and no request.
                if self.info:
                    self._take_back()
                continue
            if self.info is None:
                code = ErrorCode.LOAD_FAILED if error.code == ErrorCode.RUNNER_DIED else error.code
                return SlotwiseError(code, error.message)
            failed_loads += self.state != "ready"
            if failed_loads == MAX_FAILED_LOADS:
                return SlotwiseError(ErrorCode.UNAVAILABLE, f"the model will not reload: {error}")
            log.warning("%s: %s; starting another", self._path.name, error)
            self._bury(error, process.ended_from_outside or bool(cause_of_shortage(error)))
            await anyio.sleep(BACKOFF_S[min(self._crashes, len(BACKOFF_S)) - 1])

    def _shrinks(self, error: SlotwiseError) -> bool:
        """Notes a death for want of memory, unless the last such one left nothing to give up."""
        cause, setbacks = cause_of_shortage(error), self._settings.setbacks
        if cause is None or len(setbacks) == MAX_SETBACKS:
            return False
        setback = Setback(is_on_gpu(cause), loading=self.state != "ready")
        if setback == self._in_vain:
            return False
        self._settings = replace(self._settings, setbacks=(*setbacks, setback))
        return True

    def _take_back(self) -> None:
        """Forgets a dead runner."""
        self._crashes = self.crashes_in_a_row + 1
        self.state = "restarting"
        self.restarts += 1
        self._past, self._stats = self.stats, Stats()
        for call in self._sent.values():
            call.take_back()
        self._sent, self._on_trial, self._cancelled = {}, set(), set()

    def _bury(self, error: SlotwiseError, from_outside: bool) -> None:
        suspects = blame.strike(self._sent.values(), from_outside)
        alone = len(self._sent) == 1 and not self._cancelled
        self._take_back()
        if alone and suspects and blame.convicts(suspects[0], from_outside):
            message = f"this request kills the runner, even alone: {error}"
            suspects[0].end(SlotwiseError(ErrorCode.RUNNER_DIED, message))

    def _welcome(self, ready: Ready) -> None:
        for warning in ready.warnings:
            if not self.info or warning not in self.info.warnings:
                log.warning("%s", warning)
        setbacks = [replace(each, loading=False) for each in self._settings.setbacks]
        if len(setbacks) > len(ready.shrunk):
            self._in_vain = setbacks.pop()
        live_window = ready.window if ready.pool else 0
        self._settings = replace(self._settings, setbacks=tuple(setbacks), live_window=live_window)
        for call in list(self.backlog.calls):
            if isinstance(call, Stream):
                call.narrow(ready.window)
        self.state, self.info, self._ready_at = "ready", ready, anyio.current_time()
        self._loaded.set()
        self._send_unsent()

    def _receive(self, event: Event) -> None:
        if isinstance(event, Stats):
            self._stats = event
        elif isinstance(event, Ready):
            self._welcome(event)
        elif not isinstance(event, Hello | Fatal):
            self._deliver(event)

    def _deliver(self, reply: Reply) -> None:
        call = self._sent.get(reply.id)
        if call is None:
            if isinstance(reply, Terminal):
                self._cancelled.discard(reply.id)
            return
        call.receive(reply)
        if call.ended_at is not None:
            self._sent.pop(reply.id, None)
        if blame.is_cleared(call) or isinstance(reply, Finished | Embedded):
            self._crashes = 0
            self._acquit(call)

    def _add(self, call: AnyCall) -> AnyCall:
        self._check_alive()
        self.backlog.add(call)
        if self.state == "ready" and not self._on_trial:
            self._send([call])
        return call

    def _ended(self, call: Call) -> None:
        self.backlog.remove(call)
        if call.wire_id is not None and self._process:
            del self._sent[call.wire_id]
            self._cancelled.add(call.wire_id)
            self._process.send(Cancel(call.wire_id))
        self._acquit(call)
        if not self.backlog.calls:
            self._on_idle()

    def _acquit(self, call: Call) -> None:
        if call in self._on_trial:
            self._on_trial.remove(call)
            if not self._on_trial and self.state == "ready":
                self._send_unsent()

    def _send_unsent(self) -> None:
        unsent = [call for call in self.backlog.calls if call.wire_id is None]
        trial = blame.next_trial(unsent)
        self._on_trial = set(trial)
        self._send(trial or unsent)

    def _send(self, calls: Iterable[Call]) -> None:
        assert self._process
        for call in calls:
            wire_id = next(self._ids)
            self._sent[wire_id] = call
            self._process.send(call.put(wire_id))

    def _check_alive(self) -> None:
        if self._stop:
            raise SlotwiseError.of(self._stop.problem)
