"""Keeps a runner alive in one place, and takes its calls back when it is not."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Literal, Protocol

import anyio
from msgspec.structs import replace

from slotwise.placement.shortage import cause_of_shortage, is_on_gpu
from slotwise.settings import RunnerSettings, Setback
from slotwise.supervisor import blame
from slotwise.supervisor.call import Call
from slotwise.supervisor.tally import added, totals_of
from slotwise_protocol.errors import ErrorCode, SlotwiseError
from slotwise_protocol.messages import (
    Cancel,
    Command,
    Embedded,
    Event,
    Fatal,
    Finished,
    Hello,
    Ready,
    Reply,
    Stats,
    Terminal,
)

State = Literal["loading", "ready", "restarting", "stopped"]

log = logging.getLogger(__name__)

# By the number of crashes with no progress in between.
BACKOFF_S = (0.0, 0.1, 0.25, 0.5, 1.0, 2.0, 5.0)
MAX_FAILED_LOADS = 5
# More than any plan has steps to shrink by.
MAX_SETBACKS = 32
# A runner that lasted this long was no part of a crash loop.
_STEADY_S = 30.0


class Runner(Protocol):
    """One life of a runner, here or on another machine."""

    pid: int | None
    ended_from_outside: bool

    def send(self, command: Command) -> None: ...

    async def run(self) -> SlotwiseError:
        """Returns why it ended. The code is `unavailable` if its place has gone with it."""


@dataclass(frozen=True)
class Place:
    """Where runners can be started."""

    name: str
    launch: Callable[[RunnerSettings, Callable[[Event], None]], Runner]


class Owner(Protocol):
    def settings_for(self, replica: "Replica") -> RunnerSettings: ...

    def welcome(self, replica: "Replica") -> None:
        """Its runner is ready."""

    def dispatch(self) -> None:
        """There are calls to send, or there is a runner to take them."""

    def relieve(self, replica: "Replica") -> None:
        """Its runner has nothing waiting."""


class Replica:
    def __init__(self, place: Place, owner: Owner) -> None:
        self.name = place.name
        self.state: State = "loading"
        self.info: Ready | None = None
        self.restarts = 0
        # When its runner's last heartbeat came.
        self.heard_at = time.monotonic()
        # Why the last runner ended.
        self.last_error: SlotwiseError | None = None
        # The calls that the present runner has, in the order sent, and the sum of their choices.
        self.sent: dict[int, Call] = {}
        self.load = 0
        self._place = place
        self._owner = owner
        self._setbacks: tuple[Setback, ...] = ()
        # A kind of setback that no longer makes the plan smaller.
        self._in_vain: Setback | None = None
        self._kernels_crashed = False
        self._runner: Runner | None = None
        self._crashes = 0
        self._ready_at = 0.0
        self._ids = count()
        self._on_trial: set[Call] = set()
        # The ids of calls that have left, and that the runner may still be working on.
        self._cancelled: set[int] = set()
        self._stats = self._past = Stats()

    @property
    def pid(self) -> int | None:
        return self._runner.pid if self._runner else None

    @property
    def holds_trial(self) -> bool:
        return bool(self._on_trial)

    @property
    def crashes_in_a_row(self) -> int:
        steady = self.state == "ready" and anyio.current_time() - self._ready_at > _STEADY_S
        return 0 if steady else self._crashes

    @property
    def stats(self) -> Stats:
        """The present runner's state, with totals over all its predecessors."""
        return added([self._stats, self._past])

    async def run(self) -> SlotwiseError:
        """Returns why no runner can be kept up."""
        try:
            return await self._keep_alive()
        finally:
            self.state, self._runner = "stopped", None
            self._take_back()

    def send(self, call: Call, on_trial: bool = False) -> None:
        assert self._runner
        wire_id = next(self._ids)
        self.sent[wire_id], call.replica = call, self
        self.load += call.weight
        if on_trial:
            self._on_trial.add(call)
        self._runner.send(call.put(wire_id))

    def withdraw(self, call: Call) -> None:
        """The runner is to forget a call, which has ended or is to go elsewhere."""
        assert call.wire_id is not None
        if self._runner:
            self._cancelled.add(call.wire_id)
            self._runner.send(Cancel(call.wire_id))
        self._drop(call)
        self._acquit(call)

    async def _keep_alive(self) -> SlotwiseError:
        failed_loads = 0
        while True:
            settings = replace(self._owner.settings_for(self), setbacks=self._setbacks)
            if self._kernels_crashed:
                settings = replace(settings, kernels="ggml")
            self._runner = runner = self._place.launch(settings, self._receive)
            self.last_error = error = await runner.run()
            self._runner = None
            if error.code == ErrorCode.UNAVAILABLE:
                return error
            if self.state == "ready":
                failed_loads = 0
            if remedy := self._remedy(error):
                log.warning("%s: %s; starting again with %s", self.name, error, remedy)
                # The set-up was at fault, and no request.
                if self.info:
                    self._note_crash()
                    self._owner.dispatch()
                continue
            failed_loads += self.state != "ready"
            # A first load that fails by itself would fail again. One that was killed need not.
            hopeless = not runner.ended_from_outside or failed_loads == MAX_FAILED_LOADS
            if self.info is None and hopeless:
                code = ErrorCode.LOAD_FAILED if error.code == ErrorCode.RUNNER_DIED else error.code
                return SlotwiseError(code, error.message)
            if failed_loads == MAX_FAILED_LOADS:
                return SlotwiseError(ErrorCode.UNAVAILABLE, f"the model will not reload: {error}")
            log.warning("%s: %s; starting another", self.name, error)
            self._bury(error, runner.ended_from_outside or bool(cause_of_shortage(error)))
            self._owner.dispatch()
            await anyio.sleep(BACKOFF_S[min(self._crashes, len(BACKOFF_S)) - 1])

    def _remedy(self, error: SlotwiseError) -> str | None:
        """Changes how the next runner is set up, if that is what killed this one, and says how."""
        if error.code == ErrorCode.KERNEL_FAULT and not self._kernels_crashed:
            self._kernels_crashed = True
            return "ggml's kernels, which are slower"
        return "a smaller plan" if self._shrinks(error) else None

    def _shrinks(self, error: SlotwiseError) -> bool:
        """Notes a death for want of memory, unless the last such one left nothing to give up."""
        cause = cause_of_shortage(error)
        if cause is None or len(self._setbacks) == MAX_SETBACKS:
            return False
        setback = Setback(is_on_gpu(cause), loading=self.state != "ready")
        if setback == self._in_vain:
            return False
        self._setbacks += (setback,)
        return True

    def _note_crash(self) -> None:
        self._crashes = self.crashes_in_a_row + 1
        self.state = "restarting"
        self.restarts += 1
        self._take_back()

    def _take_back(self) -> None:
        """Forgets a dead runner."""
        self._past, self._stats = totals_of(self.stats), Stats()
        for call in self.sent.values():
            call.take_back()
        self.sent, self.load, self._on_trial, self._cancelled = {}, 0, set(), set()

    def _bury(self, error: SlotwiseError, from_outside: bool) -> None:
        suspects = blame.strike(self.sent.values(), from_outside)
        alone = len(self.sent) == 1 and not self._cancelled
        self._note_crash()
        if alone and suspects and blame.convicts(suspects[0], from_outside):
            message = f"this request kills the runner, even alone: {error}"
            suspects[0].end(SlotwiseError(ErrorCode.RUNNER_DIED, message))

    def _receive(self, event: Event) -> None:
        if isinstance(event, Stats):
            self._stats, self.heard_at = event, time.monotonic()
            if self.state == "ready" and not event.waiting:
                self._owner.relieve(self)
        elif isinstance(event, Ready):
            self._welcome(event)
        elif not isinstance(event, Hello | Fatal):
            self._deliver(event)

    def _welcome(self, ready: Ready) -> None:
        setbacks = [replace(each, loading=False) for each in self._setbacks]
        if len(setbacks) > len(ready.shrunk):
            self._in_vain = setbacks.pop()
        self._setbacks = tuple(setbacks)
        self.state, self.info, self._ready_at = "ready", ready, anyio.current_time()
        self._owner.welcome(self)

    def _deliver(self, reply: Reply) -> None:
        call = self.sent.get(reply.id)
        if call is None:
            if isinstance(reply, Terminal):
                self._cancelled.discard(reply.id)
            return
        if isinstance(reply, Terminal):
            self._drop(call)
        call.receive(reply)
        if blame.is_cleared(call) or isinstance(reply, Finished | Embedded):
            self._crashes = 0
            self._acquit(call)
        elif call.ended_at is not None:
            self._acquit(call)

    def _drop(self, call: Call) -> None:
        assert call.wire_id is not None
        del self.sent[call.wire_id]
        self.load -= call.weight
        call.wire_id = call.replica = None

    def _acquit(self, call: Call) -> None:
        if call in self._on_trial:
            self._on_trial.remove(call)
            if not self._on_trial:
                self._owner.dispatch()
