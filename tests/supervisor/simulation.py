"""The real `ReplicaSet`, between simulated clients and runners that a seed makes misbehave."""

from collections import Counter, deque
from dataclasses import dataclass, field
from random import Random

from msgspec.structs import astuple

from slotwise.settings import RunnerSettings
from slotwise.supervisor import blame
from slotwise.supervisor.call import Call, ScoreCount, TextCall
from slotwise.supervisor.replica_set import ReplicaSet, SendCommand
from slotwise_protocol import messages as wire
from slotwise_protocol.errors import ErrorCode, RunnerExit, SlotwiseError
from slotwise_protocol.request import Options, Tokens

SMALL_WINDOW, SLOTS = 12, 3
CANCELLED = SlotwiseError(ErrorCode.CANCELLED, "cancelled")
CRASH = SlotwiseError(ErrorCode.RUNNER_DIED, "a crash")
KILL = SlotwiseError(ErrorCode.RUNNER_DIED, "a kill", exit=RunnerExit(external=True))
NODE_LOST = SlotwiseError(ErrorCode.UNAVAILABLE, "the node is lost")
FAULTS = [
    CRASH,
    KILL,
    NODE_LOST,
    SlotwiseError(ErrorCode.KERNEL_FAULT, "a fault in the kernels"),
    SlotwiseError(ErrorCode.LOAD_FAILED, "no memory", exit=RunnerExit(short_of="host")),
]


def token(name, seed, choice, position):
    return hash((name, seed, choice, position)) % 1000


def spelling(token):
    """Its text and its thinking. A third of all tokens are thinking."""
    return (f"{token} ", "") if token % 3 else ("", f"{token} ")


@dataclass
class SimulatedClient:
    """A call's prompt begins with the index of its client, which is its name."""

    call: Call
    # Where it kills a runner: -1 in intake, or else in the decode after so many tokens.
    poison: int | None
    reads: bool
    # Since it last read.
    woken: bool = False
    read: list[wire.Delta] = field(default_factory=list)
    accepted: wire.Accepted | None = None
    deaths: int = 0
    ending: tuple | None = None


@dataclass
class RunningRequest:
    name: int
    seed: int
    limit: int
    lengths: list[int] | None
    steps: int = 0
    started: bool = False

    def kills(self, poison):
        decodes = self.lengths is None or self.steps
        return poison is not None and decodes and max(self.lengths or [poison]) >= poison


class SimulatedRunner:
    def __init__(self, clients, settings, random):
        self.clients, self.random = clients, random
        affordable = SMALL_WINDOW if settings.setbacks else settings.live_window
        self.window = settings.ctx or affordable or random.randint(90, 100)
        self.shrunk = ["the pool"] * min(len(settings.setbacks), 2)
        self.commands, self.events, self.requests = deque(), deque(), {}
        self.loaded, self.last_id = False, -1
        # An overlapped runner launches each step before it reads the last one's tokens.
        self.overlaps, self.in_flight = random.random() < 0.5, []
        # Once it has a fault it does nothing. The supervisor learns of that some time later.
        self.fault = self.killer = None

    def work(self):
        if self.fault:
            return
        if not self.loaded:
            self.loaded = True
            sizes = {"pool": 100, "slots": SLOTS, "shrunk": self.shrunk}
            info = wire.Ready("any", 9, None, None, None, self.window, 9, 1, 0, 0, 0, **sizes)
            self.events.append(info)
        elif self.random.random() < 0.15:
            self.events.append(wire.Stats(waiting=max(0, len(self.requests) - SLOTS)))
        elif self.commands and self.random.random() < 0.7:
            self._intake(self.commands.popleft())
        else:
            self._step()

    def _intake(self, command):
        if isinstance(command, wire.Cancel):
            if self.requests.pop(command.id, None):
                self.events.append(wire.Failed(command.id, CANCELLED.problem))
            return
        assert command.id > self.last_id, "wire ids must increase"
        self.last_id, ids = command.id, command.prompt.ids
        if self.clients[ids[0]].poison == -1:
            self.fault, self.killer = CRASH, ids[0]
            return
        request = RunningRequest(ids[0], 0, 0, None)
        window = self.window
        if isinstance(command, wire.Submit):
            options = command.options
            window = options.window or window
            assert window <= self.window, "a replay's window is larger than its runner's"
            request.seed = options.seed or self.random.randint(1, 999)
            request.limit = min(options.max_tokens, window - len(ids))
            request.lengths = [len(each) for each in command.resume] or [0] * options.n
        self.requests[command.id] = request
        self.events.append(wire.Accepted(command.id, ids, request.seed, window, 0))

    def _step(self):
        batch = list(self.requests.items())[:SLOTS]
        self.events += [wire.Started(id, 0) for id, request in batch if not request.started]
        for _, request in batch:
            request.started = True
        if self.overlaps:
            batch, self.in_flight = self.in_flight, batch
        self._collect(batch)

    def _collect(self, batch):
        """A request that has ended since the launch gets nothing, but can still be fatal."""
        for _, request in batch:
            if request.kills(self.clients[request.name].poison):
                self.fault, self.killer = CRASH, request.name
                return
        rows, endings = wire.Advanced([], [], [], []), []
        for id, request in batch:
            if id not in self.requests:
                continue
            request.steps += 1
            for choice, length in enumerate(request.lengths or ()):
                if length < request.limit:
                    request.lengths[choice] += 1
                    drawn = token(request.name, request.seed, choice, length)
                    self._report(rows, endings, id, choice, drawn, length + 1 == request.limit)
            if request.lengths is None:
                endings.append(wire.Embedded(id, bytes([request.name]), 1))
            elif min(request.lengths) >= request.limit:
                endings.append(wire.Finished(id))
            else:
                continue
            del self.requests[id]
        self.events += [rows] * bool(rows.ids) + endings

    def _report(self, rows, deltas, id, choice, drawn, is_last):
        text, thinking = spelling(drawn)
        if is_last or thinking:
            reason = "length" if is_last else None
            deltas.append(wire.Delta(id, choice, text, [drawn], reason, reasoning=thinking))
        else:
            for column, value in zip(astuple(rows), (id, choice, drawn, text), strict=True):
                column.append(value)


class SupervisorSimulation:
    def __init__(self, seed):
        self.random = random = Random(seed)
        self.core = ReplicaSet(max_choices=random.choice([8, 100]))
        self.count = random.choice([1, 1, 2, 3])
        self.fault_rate = random.choice([0, 0.003, 0.03])
        self.poison_rate = random.choice([0, 0.1, 0.3])
        self.impatience = random.choice([0, 0.1])
        self.clients, self.live, self.runners, self.now = [], {}, {}, 1.0
        # What happened, so that a test can tell that its seeds reach every path.
        self.seen = Counter()

    def run(self):
        for _ in range(300):
            draw = self.random.random()
            if draw < 0.02:
                for _ in range(self.random.choice([1, 1, 1, 10])):
                    self._submit()
            elif draw < 0.03 and self.live:
                self._cancel(self.random.choice(list(self.live)))
            else:
                self._advance(self.fault_rate)
        if self.random.random() < 0.1:
            self.core.stop(NODE_LOST, self.now)
            self._perform()
        for client in self.clients:
            client.reads = True
        for _ in range(10_000):
            if not self.core.backlog.calls:
                break
            self._advance(fault_rate=0)
        assert not self.core.backlog.calls, "a call never ends"
        for name, client in enumerate(self.clients):
            self._check_outcome(name, client)
        return self.seen

    def _submit(self):
        random, name = self.random, len(self.clients)
        prompt = Tokens([name, 1, 2, 3])
        if random.random() < 0.2:
            call = Call(wire.Embed(0, prompt), self.now)
        else:
            options = Options(n=random.choice([1, 1, 2]), max_tokens=random.choice([1, 3, 8, 24]))
            streamed, paced = random.choice([(False, False), (True, False), (True, True)])
            call = TextCall(
                wire.Submit(0, prompt, options), self.now, streamed, paced, ScoreCount()
            )
        poison = random.choice([-1, 1, 17]) if random.random() < self.poison_rate else None
        try:
            self.core.submit(call)
        except SlotwiseError as error:
            self.seen[error.code] += 1
        else:
            self.clients.append(SimulatedClient(call, poison, reads=random.random() < 0.7))
            self.live[call] = self.clients[-1]
        self._perform()

    def _cancel(self, call):
        self.core.cancel(call, CANCELLED, self.now)
        self._perform()

    def _advance(self, fault_rate):
        """Does the shell's part for one replica, and lets a client read."""
        core, random = self.core, self.random
        self.now += 0.01
        live = [replica for replica in core.replicas if replica.state != "stopped"]
        if len(live) < self.count:
            live.append(core.add_replica("replica", several=self.count > 1))
        replica = random.choice(live)
        if not (runner := self.runners.get(replica)):
            if core.may_start(replica):
                settings = core.settings_for(replica, RunnerSettings())
                self.runners[replica] = SimulatedRunner(self.clients, settings, random)
        elif not runner.fault and random.random() < fault_rate * (1 if runner.loaded else 10):
            runner.fault = random.choice(FAULTS)
        elif runner.killer is not None and random.random() < self.impatience:
            # Its client gives up during the stall that it has caused.
            self._cancel(self.clients[runner.killer].call)
        elif runner.fault and random.random() < 0.3:
            self._reap(replica, runner)
        elif runner.events and random.random() < 0.6:
            self._deliver(replica, runner, random.randint(1, len(runner.events)))
        else:
            runner.work()
        if self.live and (client := random.choice(list(self.live.values()))).reads:
            self._read(client)

    def _deliver(self, replica, runner, count):
        for _ in range(count):
            event = runner.events.popleft()
            if isinstance(event, wire.Accepted) and event.id in replica.sent:
                client = self.clients[event.prompt[0]]
                client.accepted = client.accepted or event
            load = replica.load
            self.core.receive(replica, event, self.now)
            self._perform()
            self.seen["work stolen"] += isinstance(event, wire.Stats) and replica.load > load

    def _reap(self, replica, runner):
        # A pipe keeps what a dead runner wrote. A lost node takes it along.
        self._deliver(replica, runner, 0 if runner.fault is NODE_LOST else len(runner.events))
        held = [self.live[call] for call in replica.sent.values()]
        del self.runners[replica]
        if isinstance(self.core.exited(replica, runner.fault, self.now), SlotwiseError):
            self.core.remove_replica(replica)
        self._perform()
        for client in held:
            client.deaths += 1
            if client.call.error and client.call.error.code == ErrorCode.RUNNER_DIED:
                innocent = runner.killer is not None and self.clients[runner.killer] is not client
                assert len(held) == 1 and not innocent, "a call was blamed for another's crash"
                assert client.deaths >= (7 if runner.fault is KILL else 3), "blamed too soon"

    def _read(self, client):
        if isinstance(call := client.call, TextCall):
            assert client.woken or not call.unread.size_bytes, "a reader sleeps on its tokens"
            client.woken = False
            client.read += iter(call.read, None)
            if call.paused:
                self.seen["resumed"] += 1
                self.core.resume(call)
                self._perform()

    def _perform(self):
        for action in self.core.take_actions():
            if isinstance(action, SendCommand):
                assert action.replica.state == "ready", "a command went to no runner"
                self.runners[action.replica].commands.append(action.command)
                if not isinstance(action.command, wire.Cancel):
                    call, trial = action.replica.sent[action.command.id], action.replica.on_trial
                    assert not trial or call in trial, "a call joined a trial"
            elif client := self.live.get(call := action.call):
                client.woken = True
                if call.ended_at:
                    del self.live[call]
                    client.ending = call.ended_at, call.error
        self._check_invariants()

    def _check_invariants(self):
        core, live = self.core, list(self.live)
        assert list(core.backlog.calls) == live, "a call left the backlog, and no one was woken"
        assert core.backlog.choices == sum(call.choices for call in live)
        unsent = set(live)
        for replica in core.replicas:
            calls = replica.sent.values()
            assert unsent.issuperset(calls), "a call is in two places"
            unsent.difference_update(calls)
            assert replica.state == "ready" or not calls, "a dead runner holds calls"
            assert replica.load == sum(call.choices for call in calls), "a load is miscounted"
            assert replica.on_trial.issubset(calls), "a trial outlives its calls"
        ready = core.ready
        assert sum(bool(replica.on_trial) for replica in ready) <= 1, "two trials at once"
        assert len({replica.info.window for replica in ready}) <= 1, "windows differ"
        if any(not replica.on_trial for replica in ready):
            assert all(c.paused or blame.awaits_trial(c) for c in unsent), "a call is stranded"

    def _check_outcome(self, name, client):
        call, error = client.call, client.call.error
        assert client.ending == (call.ended_at, error), "a call ended twice"
        self.seen[error.code if error else "answered"] += 1
        if error:
            allowed = {
                ErrorCode.CANCELLED: error is CANCELLED,
                ErrorCode.RUNNER_DIED: client.poison is not None or self.fault_rate,
                ErrorCode.SLOW_READER: isinstance(call, TextCall) and not call.paced,
                ErrorCode.UNAVAILABLE: self.core.stop_reason or self.fault_rate,
            }
            assert allowed[error.code], f"a sound call failed: {error}"
        elif not isinstance(call, TextCall):
            assert call.last_reply.vector == bytes([name]), "a reply went to the wrong call"
        else:
            self._read(client)
            length = min(call.options.max_tokens, client.accepted.window - 4)
            for index, choice in enumerate(call.output().choices):
                expected = [token(name, client.accepted.seed, index, at) for at in range(length)]
                assert choice.tokens == expected, "an answer is not the undisturbed one"
                assert (choice.text, choice.reasoning) == _spelled(expected), "the text is wrong"
                deltas = [delta for delta in client.read if delta.choice == index]
                read = [each for delta in deltas for each in delta.tokens]
                assert not call.streamed or read == expected, "a reader missed tokens"
                for delta in deltas:
                    assert (delta.text, delta.reasoning) == _spelled(delta.tokens), "a bad merge"
                    assert not (delta.text and delta.reasoning), "a bad merge"
                    self.seen["merged"] += len(delta.tokens) > 1


def _spelled(tokens):
    return tuple(map("".join, zip(*map(spelling, tokens), strict=True)))
