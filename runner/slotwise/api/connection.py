"""One client's connection: whether it is in use, and how much output is held for it."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, cast

from aiohttp import web

from slotwise.supervisor.supervisor import RequestStream

if TYPE_CHECKING:
    from slotwise.api.doorway import Doorway


class Connection(asyncio.BufferedProtocol):
    """Stands in front of the HTTP protocol, which it makes when the first bytes come."""

    def __init__(self, doorway: "Doorway") -> None:
        self.doorway = doorway
        # Those of the request that is being answered.
        self.streams: list[RequestStream] = []
        # Since when the socket has been too full to take what is written.
        self.blocked_at: float | None = None
        self._http: asyncio.Protocol | None = None
        # What it has read while it waits in the doorway's queue.
        self._queued = b""
        self._requests = 0
        self._used_at = self._read_at = time.monotonic()
        self._unsent_bytes = self._written_bytes = 0

    @property
    def held_bytes(self) -> int:
        """A write stays in memory whole until its last byte is sent."""
        begun = (stream for stream in self.streams if stream.started_at)
        return self._written_bytes + sum(stream.held_bytes for stream in begun)

    def idle_s(self, now: float) -> float:
        """For how long it has had no request."""
        return 0.0 if self._requests or self._queued else now - self._used_at

    def stalled_s(self, now: float) -> float:
        """For how long the client has taken none of what is unsent, going by the last look."""
        unsent_bytes = self.transport.get_write_buffer_size()
        waits = self.blocked_at or (unsent_bytes and not self._requests)
        if unsent_bytes < self._unsent_bytes or not waits:
            self._read_at = now
        self._unsent_bytes = unsent_bytes
        return now - self._read_at

    @contextmanager
    def answering(self) -> Iterator[None]:
        # aiohttp sends a whole response after its handler has returned, but in the same task.
        self._requests += 1
        cast("asyncio.Task[object]", asyncio.current_task()).add_done_callback(self._answered)
        try:
            yield
        finally:
            self.streams = []

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.doorway.connections.add(self)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self.doorway.buffer()

    def buffer_updated(self, nbytes: int) -> None:
        data = self.doorway.take(nbytes)
        waits = not data.startswith(b"GET ") if self.doorway.flooded else data.startswith(b"POST ")
        if not (waits or self._queued):
            self._pass_on(data)
            return
        self.transport.pause_reading()
        if not self._queued:
            self.doorway.queue(self._resume)
        self._queued += data

    def connection_lost(self, error: Exception | None) -> None:
        self.doorway.connections.discard(self)
        if self._http:
            self._http.connection_lost(error)

    def pause_writing(self) -> None:
        self.blocked_at = self._read_at = time.monotonic()
        self._written_bytes = self.transport.get_write_buffer_size()
        if self._http:
            self._http.pause_writing()

    def resume_writing(self) -> None:
        self.blocked_at, self._written_bytes = None, 0
        if self._http:
            self._http.resume_writing()

    def _answered(self, _: object) -> None:
        self._requests -= 1
        self._used_at = time.monotonic()

    def _resume(self) -> None:
        data, self._queued, self._used_at = self._queued, b"", time.monotonic()
        if self.transport.is_closing():
            self.doorway.seen(len(data))
        else:
            self.transport.resume_reading()
            self._pass_on(data)

    def _pass_on(self, data: bytes) -> None:
        asyncio.get_running_loop().call_soon(self.doorway.seen, len(data))
        if self._http is None:
            self._http = self.doorway.http()
            self._http.connection_made(self.transport)
        self._http.data_received(data)


CONNECTION = web.RequestKey("connection", Connection)
