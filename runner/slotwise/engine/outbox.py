"""Gathers a step's events into one frame."""

from collections.abc import Callable, Sequence

from slotwise_protocol.errors import ErrorCode, Problem
from slotwise_protocol.messages import Event

Send = Callable[[Sequence[Event]], None]

CANCELLED = Problem(ErrorCode.CANCELLED, "the request was cancelled")


class Outbox(list[Event]):
    def __init__(self, send: Send) -> None:
        self._send = send

    def flush(self) -> None:
        if self:
            self._send(self)
            self.clear()
