"""The async shell around `ReplicaSet`: it feeds in events, runs the runners and wakes callers."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from time import monotonic
from typing import Any, Protocol, Self, TypeVar

import anyio
from msgspec.structs import replace

from slotwise.models.fingerprint import fingerprint
from slotwise.settings import RunnerSettings, Settings
from slotwise.supervisor.call import Call, ScoreCount, TextCall
from slotwise.supervisor.output import RequestOutput
from slotwise.supervisor.replica import Replica, ReplicaState, sum_stats
from slotwise.supervisor.replica_set import ReplicaSet, SendCommand
from slotwise_protocol import messages as wire
from slotwise_protocol.errors import ErrorCode, SlotwiseError
from slotwise_protocol.request import Options, Prompt, Text, Tokens

AnyReply = TypeVar("AnyReply", bound=wire.Reply)

# Waking a reader costs far more than taking in a token, so all readers together are woken only so
# often, and each then takes several. With a step of 10 ms, that holds up none of 50 streams.
_WAKES_PER_S = 5000


class RunnerHandle(Protocol):
    """One life of a runner, here or on another machine."""

    pid: int | None

    def send(self, command: wire.Command) -> None: ...

    async def run(self) -> SlotwiseError:
        """Returns why it ended. The code is `unavailable` if no other can be started there."""


Launcher = Callable[[RunnerSettings, Callable[[wire.Event], None]], RunnerHandle]
# Decides where runners go, and calls `run_replica` for each. Returns why it cannot go on.
Provisioner = Callable[["Supervisor"], Awaitable[SlotwiseError]]


class Supervisor:
    """Takes one model's calls, and sees that each ends exactly once, with a result or an error."""

    def __init__(
        self,
        path: Path,
        settings: Settings,
        on_idle: Callable[[], None] = lambda: None,
        others_bytes: Callable[[], int] = lambda: 0,
    ) -> None:
        """`others_bytes` gives the weights that other models have mapped at that moment."""
        self.path, self.settings = path, RunnerSettings.of(settings)
        self._core = ReplicaSet(settings.max_queue)
        self.backlog, self.replicas = self._core.backlog, self._core.replicas
        # Why no runner can be kept up.
        self.failure: SlotwiseError | None = None
        # The provisioner sets it.
        self.provisioned = anyio.Event()
        self.stopped = anyio.Event()
        self._on_idle, self._others_bytes = on_idle, others_bytes
        self._handles: dict[Replica, RunnerHandle] = {}
        # Under a call, or under None for those that wait for a replica to load or go.
        self._waiters: defaultdict[Call | None, asyncio.Event] = defaultdict(asyncio.Event)
        # The streams to wake in the next round, and the earliest time for that.
        self._round: list[Call] = []
        self._round_at = 0.0

    @property
    def runners(self) -> list[wire.Ready]:
        """Those that are up, or were and are being replaced."""
        return [each.info for each in self.replicas if each.info and each.state != "stopped"]

    @property
    def info(self) -> wire.Ready | None:
        return self._core.info

    @property
    def state(self) -> ReplicaState:
        if self._core.stop_reason:
            return "stopped"
        return "ready" if self._core.ready else "restarting" if self.info else "loading"

    @property
    def pid(self) -> int | None:
        return next(filter(None, map(self.pid_of, self.replicas)), None)

    @property
    def restarts(self) -> int:
        return sum(replica.restarts for replica in self.replicas)

    @property
    def last_error(self) -> SlotwiseError | None:
        return next((each.last_error for each in self.replicas if each.last_error), None)

    @property
    def crashes_in_a_row(self) -> int:
        """Of the soundest replica, since that one can take every call."""
        live = (replica for replica in self.replicas if replica.state != "stopped")
        return min((replica.crashes_in_a_row(monotonic()) for replica in live), default=0)

    @property
    def stats(self) -> wire.Stats:
        return sum_stats([wire.Stats(), *(replica.stats for replica in self.replicas)])

    def pid_of(self, replica: Replica) -> int | None:
        return self._handles[replica].pid if replica in self._handles else None

    async def run(self, provision: Provisioner) -> None:
        """Runs until it is cancelled, or until no runner can be kept up."""
        try:
            if not self.settings.fingerprint:
                found = await anyio.to_thread.run_sync(fingerprint, self.path, self.settings)
                self.settings = replace(self.settings, fingerprint=found)
            self.failure = await provision(self)
        except SlotwiseError as error:
            self.failure = error
        finally:
            self.stop(self.failure or SlotwiseError(ErrorCode.UNAVAILABLE, "the model was closed"))

    async def run_replica(
        self, name: str, launch: Launcher, on_loaded: Callable[[], None], several: bool
    ) -> SlotwiseError:
        """Starts one runner after another. Returns why no more can be started."""
        core, replica = self._core, self._core.add_replica(name, several)

        def receive(event: wire.Event) -> None:
            if isinstance(event, wire.Ready) and not replica.info:
                on_loaded()
                self._wake(None)
            core.receive(replica, event, monotonic())
            self._perform()

        try:
            while not core.may_start(replica):
                await self._wait(None)
            while True:
                settings = replace(self.settings, others_bytes=self._others_bytes())
                self._handles[replica] = launch(core.settings_for(replica, settings), receive)
                error = await self._handles[replica].run()
                del self._handles[replica]
                outcome = core.exited(replica, error, monotonic())
                if isinstance(outcome, SlotwiseError):
                    return outcome
                self._perform()
                await anyio.sleep(outcome)
        finally:
            self._handles.pop(replica, None)
            self._apply(core.remove_replica, replica)
            self._wake(None)

    def stop(self, reason: SlotwiseError) -> None:
        """Ends all calls, and refuses later ones. For when `run` has ended or will never begin."""
        self._apply(self._core.stop, reason, monotonic())
        self.provisioned.set()
        self.stopped.set()

    async def loaded(self) -> wire.Ready:
        await self.provisioned.wait()
        if (self.info is None or self.failure) and self._core.stop_reason:
            raise SlotwiseError.of(self._core.stop_reason.problem)
        assert self.info
        return self.info

    def submit(
        self,
        prompt: Prompt,
        options: Options,
        streamed: bool = False,
        *,
        paced: bool = False,
        score_count: ScoreCount | None = None,
    ) -> "RequestStream":
        """Queues a request, even before the model has loaded, or refuses it at once.

        A `paced` stream waits for a slow reader, and has a delta for each token. Any other merges
        the text that is unread, fails a reader far behind, and has its scores in the deltas alone.
        """
        question = wire.Submit(0, prompt, options)
        stream = RequestStream(question, monotonic(), streamed, paced, score_count or ScoreCount())
        stream._supervisor = self
        self._apply(self._core.submit, stream)
        return stream

    async def embed(self, inputs: Iterable[Text | Tokens], **fields: Any) -> list[wire.Embedded]:
        """Queues all the inputs or none, with these fields of `Embed`. An error names its input."""
        return await self._ask((wire.Embed(0, each, **fields) for each in inputs), wire.Embedded)

    async def rerank(
        self, query: str, documents: Iterable[str], **fields: Any
    ) -> list[wire.Embedded]:
        """As `embed`, with fields of `Rerank`. Each vector is a document's one score."""
        questions = (wire.Rerank(0, query, each, **fields) for each in documents)
        return await self._ask(questions, wire.Embedded)

    async def tokenize(self, prompt: Prompt, add_special: bool = True) -> list[int]:
        return (await self._ask([wire.Tokenize(0, prompt, add_special)], wire.Tokenized))[0].ids

    async def detokenize(self, ids: list[int]) -> str:
        return (await self._ask([wire.Detokenize(0, ids)], wire.Detokenized))[0].text

    async def _ask(
        self, questions: Iterable[wire.Question], kind: type[AnyReply]
    ) -> list[AnyReply]:
        calls: list[Call] = []
        replies: list[AnyReply] = []
        try:
            for call in self.backlog.checked(Call(each, monotonic()) for each in questions):
                self._apply(self._core.submit, call)
                calls.append(call)
            for index, call in enumerate(calls):
                if error := await self._ended(call):
                    raise error.renamed(f"input[{index}]") if error.field == "input" else error
                assert isinstance(call.last_reply, kind)
                replies.append(call.last_reply)
            return replies
        finally:
            for call in reversed(calls):
                self._cancel(call)

    async def _ended(self, call: Call) -> SlotwiseError | None:
        while call.ended_at is None:
            await self._wait(call)
        return call.error

    def _cancel(self, call: Call) -> None:
        error = SlotwiseError(ErrorCode.CANCELLED, "the request was cancelled")
        self._apply(self._core.cancel, call, error, monotonic())

    def _apply(self, event: Callable[..., None], *arguments: object) -> None:
        event(*arguments)
        self._perform()

    def _perform(self) -> None:
        for action in self._core.take_actions():
            if isinstance(action, SendCommand):
                self._handles[action.replica].send(action.command)
            elif action.may_wait:
                self._wake_in_turn(action.call)
            else:
                self._wake(action.call)
                if not self.backlog.calls:
                    self._on_idle()

    def _wake_in_turn(self, call: Call) -> None:
        if not self._round:
            asyncio.get_running_loop().call_later(self._round_at - monotonic(), self._wake_round)
        self._round.append(call)

    def _wake_round(self) -> None:
        calls, self._round = self._round, []
        self._round_at = monotonic() + len(calls) / _WAKES_PER_S
        for call in calls:
            self._wake(call)

    def _wait(self, key: Call | None) -> Awaitable[object]:
        return self._waiters[key].wait()

    def _wake(self, key: Call | None) -> None:
        if waiter := self._waiters.pop(key, None):
            waiter.set()


class RequestStream(TextCall):
    """The caller's end of a request. Leaving its `with` block cancels one that has not ended."""

    _supervisor: Supervisor

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._supervisor._cancel(self)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> wire.Delta:
        while (delta := self.read()) is None:
            if self.ended_at is not None:
                raise self.error or StopAsyncIteration
            if self.paused:
                self._supervisor._apply(self._supervisor._core.resume, self)
            await self._supervisor._wait(self)
        return delta

    async def result(self) -> None:
        """Waits for the end, and raises the error if there is one."""
        if error := await self._supervisor._ended(self):
            raise error

    async def answer(self) -> RequestOutput:
        """Waits for the end. Deltas that were not read by now are dropped."""
        self._supervisor._apply(self._supervisor._core.stop_streaming, self)
        await self.result()
        return self.output()

    def abandon(self, error: SlotwiseError) -> None:
        self._supervisor._apply(self._supervisor._core.abandon, self, error, monotonic())
