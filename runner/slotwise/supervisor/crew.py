"""The replicas of one model, and which of them has each call.

Invariants:
- A live call is either unsent or with one replica.
- Several replicas have one window, that of the first to load, so any can replay any call.
- A replica that holds a trial is sent nothing else, and there is one trial at a time.
"""

import logging
from collections.abc import Callable, Collection

import anyio
from msgspec.structs import replace

from slotwise.settings import RunnerSettings, Settings
from slotwise.supervisor import blame
from slotwise.supervisor.call import Call
from slotwise.supervisor.replica import Place, Replica
from slotwise.supervisor.routing import Residue, is_crowded
from slotwise.supervisor.stream import Stream
from slotwise_protocol.errors import SlotwiseError
from slotwise_protocol.messages import Ready

log = logging.getLogger(__name__)


class Crew:
    def __init__(
        self, settings: Settings, calls: Collection[Call], others_bytes: Callable[[], int]
    ) -> None:
        """`calls` is a live view of the calls that have not ended, in order of arrival."""
        self.settings = RunnerSettings.of(settings)
        # With those that have stopped, whose totals and errors still count.
        self.replicas: list[Replica] = []
        # Of the runner that was ready last.
        self.info: Ready | None = None
        # Whoever finds the places sets both: the first before any runner starts.
        self.several = False
        self.loaded = anyio.Event()
        self._calls = calls
        # Whether the replicas take their memory from one machine.
        self.shares_host = False
        self._others_bytes = others_bytes
        self._residues: dict[Replica, Residue] = {}
        self._loading: dict[Replica, Callable[[], None]] = {}
        self._turn = anyio.Lock()
        self._first: anyio.Event | None = None
        self._warned: set[str] = set()

    @property
    def ready(self) -> list[Replica]:
        return [replica for replica in self._residues if replica.state == "ready"]

    async def keep(self, place: Place, on_loaded: Callable[[], None]) -> SlotwiseError:
        """Returns why no runner can be kept up there."""
        replica = Replica(place, self)
        self.replicas.append(replica)
        async with self._turn:
            if self._first:
                await self._first.wait()
            # The others wait until this one has set the window, or has failed to.
            self._first = settled = None if self.info else anyio.Event()
        self._loading[replica] = on_loaded
        try:
            error = await replica.run()
        finally:
            self._residues.pop(replica, None)
            if settled:
                settled.set()
        self.dispatch()
        return error

    def place(self, call: Call) -> None:
        """Sends a call that is no suspect, if any replica takes calls."""
        takers = [replica for replica in self.ready if not replica.holds_trial]
        if not takers:
            return
        chosen = min(takers, key=lambda replica: replica.load)
        if self.several and call.marks:
            least = chosen.load
            chosen = max(
                (r for r in takers if r is chosen or not is_crowded(r.load, least, _slots(r))),
                key=lambda r: (self._residues[r].shared_blocks(call.marks), -r.load),
            )
        self._send(chosen, call)

    def settings_for(self, replica: Replica) -> RunnerSettings:
        siblings = [other.info for other in self.ready if other is not replica]
        reserved_bytes = sum(info.reserved_bytes for info in siblings if info and self.shares_host)
        settings = replace(self.settings, others_bytes=self._others_bytes() + reserved_bytes)
        if self.info and self.several:
            return replace(settings, ctx=self.info.window)
        return replace(
            settings, live_window=self.info.window if self.info and self.info.pool else 0
        )

    def welcome(self, replica: Replica) -> None:
        assert replica.info
        self.info = info = replica.info
        log.info("%s runs on %s", replica.name, info.kernels)
        for warning in info.warnings:
            if warning not in self._warned:
                self._warned.add(warning)
                log.warning("%s", f"{replica.name}: {warning}" if self.several else warning)
        self._residues[replica] = Residue(info.pool)
        for call in list(self._calls):
            if isinstance(call, Stream):
                call.narrow(info.window)
        if self._first:
            self._first.set()
        if on_loaded := self._loading.pop(replica, None):
            on_loaded()
        self.dispatch()

    def dispatch(self) -> None:
        if not (ready := self.ready):
            return
        unsent = [call for call in self._calls if call.replica is None and not call.paused]
        if not any(replica.holds_trial for replica in ready):
            court = min(ready, key=lambda replica: replica.load)
            # A suspect can be convicted only alone, and a runner that restarts will be empty.
            if not court.load or all(replica.state != "restarting" for replica in self.replicas):
                for suspect in blame.next_trial(unsent):
                    court.send(suspect, on_trial=True)
        for call in unsent:
            if not blame.awaits_trial(call):
                self.place(call)

    def relieve(self, replica: Replica) -> None:
        """Gives it the latest calls of a crowded replica, which has not begun them."""
        if not replica.load:
            # Suspects may be waiting for a runner to themselves.
            self.dispatch()
        donor = max(self.ready, key=lambda other: other.load)
        if replica.holds_trial or not is_crowded(donor.load, replica.load, _slots(donor)):
            return
        moved: list[Call] = []
        excess = donor.load - replica.load
        for call in reversed(donor.sent.values()):
            if not call.begun and not call.strikes and 2 * call.weight <= excess:
                moved.append(call)
                excess -= 2 * call.weight
        for call in reversed(moved):
            donor.withdraw(call)
            call.take_back()
            self._send(replica, call)

    def _send(self, replica: Replica, call: Call) -> None:
        if self.several:
            self._residues[replica].add(call.marks)
        replica.send(call)


def _slots(replica: Replica) -> int:
    assert replica.info
    return max(replica.info.slots, 1)
