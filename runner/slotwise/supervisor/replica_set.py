"""The supervisor's core: which replica has each call, and what follows when a runner dies.

It has no IO or clock. Call a method for an event, and then perform what `take_actions` returns.

Invariants, which tests/supervisor/simulation.py checks after every event:
- A call ends once. Until then it is in the backlog, and with at most one replica.
- Only a ready replica has calls. A call with no replica is paused or awaits trial, or else
  every ready replica holds a trial.
- There is one trial at a time, and its replica is sent nothing else.
- Several replicas have one window, that of the first to load, so any can replay any call.
"""

import logging
from itertools import count
from typing import cast

from msgspec import Struct
from msgspec.structs import replace

from slotwise.settings import RunnerSettings
from slotwise.supervisor import blame
from slotwise.supervisor.backlog import Backlog, with_reserve
from slotwise.supervisor.call import Call, TextCall
from slotwise.supervisor.replica import Replica
from slotwise.supervisor.routing import PrefixIndex, is_crowded
from slotwise.supervisor.unread import MAX_UNREAD_BYTES
from slotwise_protocol import messages as wire
from slotwise_protocol.errors import ErrorCode, SlotwiseError

log = logging.getLogger(__name__)


class SendCommand(Struct):
    replica: Replica
    command: wire.Command


class Notify(Struct):
    """The call has ended, or has something to read for the first time since it was read out."""

    call: Call
    # It is in mid-answer, so its reader loses little by a short wait.
    may_wait: bool = False


class ReplicaSet:
    def __init__(self, max_choices: int) -> None:
        self.backlog = Backlog(max_choices)
        # With those that have stopped, whose totals and errors still count.
        self.replicas: list[Replica] = []
        # Of the runner that was ready last.
        self.info: wire.Ready | None = None
        self.stop_reason: SlotwiseError | None = None
        self._several = False
        self._assigned: dict[Call, tuple[Replica, int]] = {}
        self._wire_ids = count()
        self._warned: set[str] = set()
        self._dispatch_due = False
        self._actions: list[SendCommand | Notify] = []

    @property
    def ready(self) -> list[Replica]:
        return [replica for replica in self.replicas if replica.state == "ready"]

    def may_start(self, replica: Replica) -> bool:
        """Until a runner has set the window, one replica loads at a time."""
        first = next(each for each in self.replicas if each.state != "stopped")
        return self.info is not None or replica is first

    def settings_for(self, replica: Replica, settings: RunnerSettings) -> RunnerSettings:
        if self.info and self._several:
            settings = replace(settings, ctx=self.info.window)
        elif self.info and self.info.pool:
            settings = replace(settings, live_window=self.info.window)
        # A runner must never refuse what the backlog took.
        return replica.policy.adjust(replace(settings, max_queue=with_reserve(settings.max_queue)))

    def take_actions(self) -> list[SendCommand | Notify]:
        if self._dispatch_due:
            self._dispatch_due = False
            self._dispatch()
        actions, self._actions = self._actions, []
        return actions

    # Events from callers.

    def submit(self, call: Call) -> None:
        if self.stop_reason:
            raise SlotwiseError.of(self.stop_reason.problem)
        self.backlog.add(call)
        self._route(call)

    def cancel(self, call: Call, error: SlotwiseError, now: float) -> None:
        if call.ended_at is None:
            self._end(call, error, now)

    def abandon(self, call: TextCall, error: SlotwiseError, now: float) -> None:
        """Drops what is unread. The reader gets this error, even if the answer was complete."""
        call.stop_streaming()
        self.cancel(call, error, now)
        call.error = call.error or error

    def resume(self, call: Call) -> None:
        call.paused, self._dispatch_due = False, True

    def stop_streaming(self, call: TextCall) -> None:
        """Its reader wants only the whole answer."""
        call.stop_streaming()
        if call.paused:
            self.resume(call)

    def stop(self, reason: SlotwiseError, now: float) -> None:
        self.stop_reason = self.stop_reason or reason
        for call in list(self.backlog.calls):
            self._end(call, SlotwiseError.of(reason.problem), now)

    # Events from runners.

    def add_replica(self, name: str, several: bool) -> Replica:
        self._several = several
        self.replicas.append(replica := Replica(name))
        return replica

    def remove_replica(self, replica: Replica) -> None:
        replica.state = "stopped"
        self._forget_runner(replica)

    def receive(self, replica: Replica, event: wire.Event, now: float) -> None:
        if isinstance(event, wire.Advanced):
            self._on_rows(replica, event, now)
        elif isinstance(event, wire.Reply):
            self._on_reply(replica, event, now)
        elif isinstance(event, wire.Ready):
            self._on_ready(replica, event, now)
        elif isinstance(event, wire.Stats):
            replica.heartbeat, replica.heard_at = event, now
            if replica.state == "ready" and not event.waiting:
                self._steal_work(replica)

    def exited(self, replica: Replica, error: SlotwiseError, now: float) -> float | SlotwiseError:
        """Returns the seconds to wait before the next runner, or why the replica must go."""
        replica.last_error, loading = error, replica.state != "ready"
        if error.code == ErrorCode.UNAVAILABLE:
            return error
        if remedy := replica.policy.remedy(error, loading):
            log.warning("%s: %s; starting again with %s", replica.name, error, remedy)
            # The set-up was at fault, so no request is blamed.
            if replica.info:
                self._restart(replica, now)
            return 0.0
        if loading and (failure := replica.policy.failed_load(error, first=not replica.info)):
            return failure
        log.warning("%s: %s; starting another", replica.name, error)
        guilty = self._blame(replica, error.exit.external or bool(error.exit.short_of))
        self._restart(replica, now)
        if guilty:
            message = f"this request kills the runner, even alone: {error}"
            self._end(guilty, SlotwiseError(ErrorCode.RUNNER_DIED, message), now)
        return replica.backoff_s

    def _on_ready(self, replica: Replica, info: wire.Ready, now: float) -> None:
        log.info("%s runs on %s", replica.name, info.kernels)
        for warning in info.warnings:
            if warning not in self._warned:
                self._warned.add(warning)
                log.warning("%s", f"{replica.name}: {warning}" if self._several else warning)
        replica.policy.loaded(info)
        replica.state, replica.prefixes = "ready", PrefixIndex(info.pool)
        replica.ready_at = replica.heard_at = now
        self.info = replica.info = info
        for call in list(self.backlog.calls):
            if isinstance(call, TextCall) and (error := call.narrow(info.window)):
                self._end(call, error, now)
        self._dispatch_due = True

    def _on_reply(self, replica: Replica, reply: wire.Reply, now: float) -> None:
        call = replica.sent.get(reply.id)
        if call is None:
            return
        if isinstance(call, TextCall) and (error := call.record(reply, now)):
            self._end(call, error, now)
        elif isinstance(reply, wire.Delta):
            assert isinstance(call, TextCall)
            self._on_tokens(replica, call, now)
        elif isinstance(reply, wire.Terminal):
            if isinstance(reply, wire.Finished | wire.Embedded):
                replica.crashes = 0
            self._unassign(call)
            call.last_reply = reply
            error = SlotwiseError.of(reply.problem) if isinstance(reply, wire.Failed) else None
            self._end(call, error, now)
        elif isinstance(reply, wire.Accepted):
            call.acknowledged = True
        elif isinstance(reply, wire.Started):
            call.begun = True

    def _on_rows(self, replica: Replica, rows: wire.Advanced, now: float) -> None:
        """Nearly every token passes through this loop."""
        # Only a request for text is given rows.
        find = cast("dict[int, TextCall]", replica.sent).get
        columns = rows.ids, rows.choices, rows.tokens, rows.texts
        for wire_id, choice, token, text in zip(*columns, strict=True):
            if call := find(wire_id):
                call.advance(choice, token, text, now)
                if call.streamed or call.strikes or replica.crashes:
                    self._on_tokens(replica, call, now)

    def _on_tokens(self, replica: Replica, call: TextCall, now: float) -> None:
        if (call.strikes or replica.crashes) and blame.is_cleared(call):
            replica.crashes = call.strikes = call.trials = 0
            self._end_trial(replica, call)
        if not call.streamed:
            return
        if not call.notified:
            call.notified = True
            self._actions.append(Notify(call, may_wait=call.first_token_at != now))
        if call.unread.size_bytes <= MAX_UNREAD_BYTES:
            return
        if call.paced:
            # This frees its slot. It goes on later as it would after a crash.
            call.paused = True
            self._withdraw(call)
        else:
            message = f"the reader fell over {MAX_UNREAD_BYTES:,} bytes behind the answer"
            self.abandon(call, SlotwiseError(ErrorCode.SLOW_READER, message), now)

    def _end(self, call: Call, error: SlotwiseError | None, now: float) -> None:
        call.error, call.ended_at = error, now
        self.backlog.remove(call, now)
        if call in self._assigned:
            self._withdraw(call)
        self._actions.append(Notify(call))

    # Crashes.

    def _blame(self, replica: Replica, external: bool) -> Call | None:
        """Counts a crash against the suspects. Returns the call that it proves guilty, if any."""
        alone = len(replica.sent) == 1
        for call in replica.sent.values():
            if blame.is_cleared(call, external):
                call.strikes = call.trials = 0
        for call in blame.suspects(replica.sent.values(), external):
            call.trials += alone and blame.awaits_trial(call)
            call.strikes += 1
            if replica.sent_count == 1 and blame.is_guilty(call, external):
                return call
        return None

    def _restart(self, replica: Replica, now: float) -> None:
        replica.crashes = replica.crashes_in_a_row(now) + 1
        replica.state = "restarting"
        replica.restarts += 1
        self._forget_runner(replica)

    def _forget_runner(self, replica: Replica) -> None:
        replica.past_stats, replica.heartbeat = replica.totals, wire.Stats()
        for call in list(replica.sent.values()):
            self._unassign(call)
        replica.sent_count, replica.prefixes = 0, PrefixIndex(0)
        self._dispatch_due = True

    def _end_trial(self, replica: Replica, call: Call) -> None:
        if call in replica.on_trial:
            replica.on_trial.remove(call)
            self._dispatch_due |= not replica.on_trial

    # Routing.

    def _dispatch(self) -> None:
        if not (ready := self.ready):
            return
        unsent = [c for c in self.backlog.calls if c not in self._assigned and not c.paused]
        idlest = min(ready, key=lambda replica: (replica.load, replica.sent_count))
        trial = blame.next_trial(unsent)
        unfit = idlest.load or (idlest.sent_count and any(map(blame.needs_unused_runner, trial)))
        # Only a call that is alone can be found guilty, so wait for a new runner if one is near.
        wait = unfit and any(replica.state == "restarting" for replica in self.replicas)
        if not wait and not any(replica.on_trial for replica in ready):
            for suspect in trial:
                idlest.on_trial.add(suspect)
                self._assign(suspect, idlest)
        for call in unsent:
            if not blame.awaits_trial(call):
                self._route(call)

    def _route(self, call: Call) -> None:
        """To the replica with its longest prefix, unless that is crowded, or else the idlest."""
        if not (takers := [replica for replica in self.ready if not replica.on_trial]):
            return
        least = min(replica.load for replica in takers)
        takers = [
            replica for replica in takers if not is_crowded(replica.load, least, replica.slots)
        ]
        hashes = call.prompt_hashes if self._several else ()
        self._assign(call, max(takers, key=lambda r: (r.prefixes.shared_blocks(hashes), -r.load)))

    def _steal_work(self, idle: Replica) -> None:
        """Moves to it the latest calls of a crowded replica, which has not begun them."""
        # Suspects may be waiting for an empty runner.
        if not idle.load:
            self._dispatch()
        busiest = max(self.ready, key=lambda replica: replica.load)
        if idle.on_trial or not is_crowded(busiest.load, idle.load, busiest.slots):
            return
        moved: list[Call] = []
        excess = busiest.load - idle.load
        for call in reversed(busiest.sent.values()):
            if not call.begun and not call.strikes and 2 * call.choices <= excess:
                moved.append(call)
                excess -= 2 * call.choices
        for call in reversed(moved):
            self._withdraw(call)
            self._assign(call, idle)

    def _assign(self, call: Call, replica: Replica) -> None:
        wire_id = next(self._wire_ids)
        self._assigned[call], replica.sent[wire_id] = (replica, wire_id), call
        replica.load += call.choices
        replica.sent_count += 1
        if self._several:
            replica.prefixes.add(call.prompt_hashes)
        call.acknowledged, call.begun, call.gained_tokens = False, False, 0
        self._actions.append(SendCommand(replica, call.command(wire_id)))

    def _withdraw(self, call: Call) -> None:
        """Takes a call from a live runner."""
        replica, wire_id = self._assigned[call]
        self._unassign(call)
        self._actions.append(SendCommand(replica, wire.Cancel(wire_id)))

    def _unassign(self, call: Call) -> None:
        replica, wire_id = self._assigned.pop(call)
        del replica.sent[wire_id]
        replica.load -= call.choices
        self._end_trial(replica, call)
