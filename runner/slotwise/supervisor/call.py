"""One question to the runner, held until it ends so that it can be put to the next runner."""

import time
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Self

import anyio
from msgspec.structs import replace

from slotwise.supervisor.routing import marks_of
from slotwise_protocol import framing
from slotwise_protocol.errors import ErrorCode, SlotwiseError
from slotwise_protocol.messages import Accepted, Failed, Question, Reply, Started

if TYPE_CHECKING:
    from slotwise.supervisor.replica import Replica


class Call:
    """Use it in a `with` block: leaving the block cancels a call that has not ended."""

    def __init__(self, question: Question, on_end: Callable[["Call"], None]) -> None:
        self.weight = 1
        self.size_bytes = len(framing.encode(question))
        self.error: SlotwiseError | None = None
        self.submitted_at = time.monotonic()
        self.ended_at: float | None = None
        # Crashes in a row that it was part of without getting much further, and those it met alone.
        self.strikes = self.trials = 0
        # It is with no runner until its reader has caught up.
        self.paused = False
        # These five are about the runner that has it.
        self.replica: Replica | None = None
        self.wire_id: int | None = None
        self.acknowledged = self.begun = False
        self.gained_tokens = 0
        self._question = question
        self._on_end = on_end
        self._last_reply: Reply | None = None
        self._changed = anyio.Event()

    @cached_property
    def marks(self) -> Sequence[int]:
        """Its prompt, for routing. Read before the first reply, after which the text is dropped."""
        return marks_of(self._question)

    @property
    def waiting_since(self) -> float:
        """When it came, or when the choice that has gone longest without a token got its last."""
        return self.submitted_at

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.ended_at is None:
            self.end(SlotwiseError(ErrorCode.CANCELLED, "the request was cancelled"))

    def put(self, wire_id: int) -> Question:
        """The command that puts this question to the present runner."""
        self.wire_id = wire_id
        return replace(self._question, id=wire_id)

    def take_back(self) -> None:
        """Forgets the runner that it was put to."""
        self.wire_id = self.replica = None
        self.acknowledged = self.begun = False
        self.gained_tokens = 0

    def receive(self, reply: Reply) -> None:
        if isinstance(reply, Accepted):
            self.acknowledged = True
        elif isinstance(reply, Started):
            self.begun = True
        else:
            self._last_reply = reply
            self.end(SlotwiseError.of(reply.problem) if isinstance(reply, Failed) else None)

    def end(self, error: SlotwiseError | None) -> None:
        assert self.ended_at is None
        self.error = error
        self.ended_at = time.monotonic()
        self._changed.set()
        self._on_end(self)

    async def result(self) -> Reply:
        while self.ended_at is None:
            await self._wait()
        if self.error:
            raise self.error
        assert self._last_reply
        return self._last_reply

    async def _wait(self) -> None:
        if self._changed.is_set():
            self._changed = anyio.Event()
        await self._changed.wait()
