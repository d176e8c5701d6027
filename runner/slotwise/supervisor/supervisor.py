"""Takes one model's calls, and sees that each ends exactly once, with a result or an error."""

from collections.abc import Awaitable, Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

import anyio
from msgspec.structs import replace

from slotwise.models.fingerprint import fingerprint
from slotwise.settings import Settings
from slotwise.supervisor.backlog import Backlog
from slotwise.supervisor.call import Call
from slotwise.supervisor.crew import Crew
from slotwise.supervisor.local import staff_locally
from slotwise.supervisor.replica import Replica, State
from slotwise.supervisor.stream import Stream
from slotwise.supervisor.tally import added
from slotwise_protocol.errors import ErrorCode, SlotwiseError
from slotwise_protocol.messages import (
    Detokenize,
    Detokenized,
    Embed,
    Embedded,
    Ready,
    Stats,
    Tokenize,
    Tokenized,
)
from slotwise_protocol.request import Options, Prompt, Text, Tokens

AnyCall = TypeVar("AnyCall", bound=Call)
# Gives a crew places for a model's runners. Returns why it cannot go on.
Staff = Callable[[Crew, Path], Awaitable[SlotwiseError]]


class Supervisor:
    def __init__(
        self,
        path: Path,
        settings: Settings,
        on_idle: Callable[[], None] = lambda: None,
        others_bytes: Callable[[], int] = lambda: 0,
        staff: Staff = staff_locally,
    ) -> None:
        """`others_bytes` gives the weights that other models have mapped at that moment."""
        self.backlog = Backlog(settings.max_queue)
        # Why no runner can be kept up.
        self.failure: SlotwiseError | None = None
        self._crew = Crew(settings, self.backlog.calls, others_bytes)
        self._path = path
        self._on_idle = on_idle
        self._staff = staff
        self._stopped = anyio.Event()
        self._stop: SlotwiseError | None = None

    @property
    def replicas(self) -> list[Replica]:
        return self._crew.replicas

    @property
    def runners(self) -> list[Ready]:
        """Those that are up, or were and are being replaced."""
        return [each.info for each in self.replicas if each.info and each.state != "stopped"]

    @property
    def info(self) -> Ready | None:
        return self._crew.info

    @property
    def state(self) -> State:
        if self._stop:
            return "stopped"
        return "ready" if self._crew.ready else "restarting" if self.info else "loading"

    @property
    def pid(self) -> int | None:
        return next((replica.pid for replica in self.replicas if replica.pid), None)

    @property
    def restarts(self) -> int:
        return sum(replica.restarts for replica in self.replicas)

    @property
    def last_error(self) -> SlotwiseError | None:
        return next((each.last_error for each in self.replicas if each.last_error), None)

    @property
    def crashes_in_a_row(self) -> int:
        """Of the soundest replica, since that one can take every call."""
        return min((r.crashes_in_a_row for r in self.replicas if r.state != "stopped"), default=0)

    @property
    def stats(self) -> Stats:
        return added([Stats(), *(replica.stats for replica in self.replicas)])

    async def run(self) -> None:
        """Runs until it is cancelled, or until no runner can be kept up."""
        try:
            if not self._crew.settings.fingerprint:
                found = await anyio.to_thread.run_sync(fingerprint, self._path)
                self._crew.settings = replace(self._crew.settings, fingerprint=found)
            self.failure = await self._staff(self._crew, self._path)
        except SlotwiseError as error:
            self.failure = error
        finally:
            self.stop(self.failure or SlotwiseError(ErrorCode.UNAVAILABLE, "the model was closed"))

    def stop(self, reason: SlotwiseError) -> None:
        """Ends all calls, and refuses later ones. For when `run` has ended or will never begin."""
        self._stop = self._stop or reason
        self._crew.loaded.set()
        self._stopped.set()
        for call in list(self.backlog.calls):
            call.end(SlotwiseError.of(reason.problem))

    async def stopped(self) -> None:
        await self._stopped.wait()

    async def loaded(self) -> Ready:
        await self._crew.loaded.wait()
        if self.info is None or self.failure:
            self._check_alive()
        assert self.info
        return self.info

    def submit(self, prompt: Prompt, options: Options, streamed: bool = False) -> Stream:
        """Queues a request, even before the model has loaded, or refuses it at once."""
        return self._add(Stream(prompt, options, streamed, self._ended))

    def submit_paced(self, prompt: Prompt, options: Options) -> Stream:
        """A stream that waits for its reader, however slow."""
        stream = self.submit(prompt, options, streamed=True)
        stream.on_resume = self._crew.dispatch
        return stream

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

    def _add(self, call: AnyCall) -> AnyCall:
        self._check_alive()
        self.backlog.add(call)
        self._crew.place(call)
        return call

    def _ended(self, call: Call) -> None:
        self.backlog.remove(call)
        if call.replica:
            call.replica.withdraw(call)
        if not self.backlog.calls:
            self._on_idle()

    def _check_alive(self) -> None:
        if self._stop:
            raise SlotwiseError.of(self._stop.problem)
