"""Takes connections as fast as they come, and starts their POST requests a few at a time.

Starting a request costs ten times as much as taking it in. Without this queue, a health probe
would wait for seconds behind a burst of thousands. In a flood of bytes all reads
join the queue, since the limit on bodies sees only what a handler has taken.
"""

import asyncio
import socket
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn, cast

import anyio
from aiohttp import web

from slotwise.supervisor.supervisor import RequestStream

LISTEN_BACKLOG = 8192
# In one turn of the event loop.
_ACCEPTS, _STARTS = 128, 8
_FLOOD_BYTES = 32 << 20
_READ_BYTES, _FLOODED_READ_BYTES = 256 << 10, 4 << 10
_OUT_OF_FILES_S = 0.1
# A connection with no request for this long gives way to one that waits.
IDLE_S = 5.0


class Connection(asyncio.BufferedProtocol):
    """Wraps the HTTP protocol, to know whether a client is active and what is held for it."""

    def __init__(self, acceptor: "Acceptor") -> None:
        self.acceptor = acceptor
        # Those of the request that is being answered.
        self.streams: list[RequestStream] = []
        # Since when the socket has been too full to take what is written.
        self.blocked_at: float | None = None
        self._http: asyncio.Protocol | None = None
        # What it has read while it waits in the acceptor's queue.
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
        self.acceptor.connections.add(self)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self.acceptor.buffer()

    def buffer_updated(self, nbytes: int) -> None:
        data = self.acceptor.take(nbytes)
        waits = not data.startswith(b"GET ") if self.acceptor.flooded else data.startswith(b"POST ")
        if not (waits or self._queued):
            self._pass_on(data)
            return
        self.transport.pause_reading()
        if not self._queued:
            self.acceptor.queue(self._resume)
        self._queued += data

    def connection_lost(self, error: Exception | None) -> None:
        self.acceptor.connections.discard(self)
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
            self.acceptor.seen(len(data))
        else:
            self.transport.resume_reading()
            self._pass_on(data)

    def _pass_on(self, data: bytes) -> None:
        asyncio.get_running_loop().call_soon(self.acceptor.seen, len(data))
        if self._http is None:
            self._http = self.acceptor.http()
            self._http.connection_made(self.transport)
        self._http.data_received(data)


CONNECTION = web.RequestKey("connection", Connection)


def listen(host: str, port: int) -> list[socket.socket]:
    """A socket for each address of the host, all on one port."""
    sockets: list[socket.socket] = []
    found = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    for family, address in dict.fromkeys((entry[0], entry[4][0]) for entry in found):
        try:
            listener = socket.create_server((address, port), family=family, backlog=LISTEN_BACKLOG)
        except OSError as error:
            # A host may name an IPv6 address on a machine that has IPv6 turned off.
            if family == socket.AF_INET6 and len(found) > 1:
                continue
            raise OSError(
                f"cannot listen: {error.strerror}. "
                "Stop the server that is there, or choose another --port"
            ) from None
        listener.setblocking(False)
        port = listener.getsockname()[1]
        sockets.append(listener)
    return sockets


class Acceptor:
    def __init__(self, http: Callable[[], asyncio.Protocol], max_connections: int) -> None:
        self.http = http
        self.connections: set[Connection] = set()
        # Whether clients wait for a connection to close.
        self.crowded = False
        self._max_connections = max_connections
        # The limit on connections bounds this.
        self._waiting: deque[Callable[[], None]] = deque()
        self._buffer = memoryview(bytearray(_READ_BYTES))
        # Read from sockets, and not yet seen by a handler.
        self._unseen_bytes = 0

    @property
    def flooded(self) -> bool:
        return self._unseen_bytes > _FLOOD_BYTES

    def buffer(self) -> memoryview:
        """For any connection's next read."""
        return self._buffer[:_FLOODED_READ_BYTES] if self.flooded else self._buffer

    def take(self, size_bytes: int) -> bytes:
        """What that read brought. Call `seen` when a handler has had its turn at it."""
        self._unseen_bytes += size_bytes
        return self._buffer[:size_bytes].tobytes()

    def seen(self, size_bytes: int) -> None:
        self._unseen_bytes -= size_bytes

    async def admit(self, listener: socket.socket) -> NoReturn:
        """The event loop's own server takes one connection a turn, which is too few."""
        while True:
            await anyio.wait_readable(listener)
            room = self._max_connections - len(self.connections)
            accepted: list[socket.socket] = []
            try:
                while len(accepted) < min(room, _ACCEPTS):
                    accepted.append(listener.accept()[0])
            except (BlockingIOError, ConnectionError):
                self.crowded = False
            except OSError:
                room = 0
            await asyncio.gather(*map(self._connect, accepted))
            if room <= 0:
                self.crowded = True
                self._close_idle()
                await anyio.sleep(_OUT_OF_FILES_S)

    def queue(self, start: Callable[[], None]) -> None:
        if not self._waiting:
            asyncio.get_running_loop().call_soon(self._start_some)
        self._waiting.append(start)

    async def _connect(self, connection: socket.socket) -> None:
        with suppress(OSError):
            loop = asyncio.get_running_loop()
            await loop.connect_accepted_socket(lambda: Connection(self), connection)

    def _close_idle(self) -> None:
        now = time.monotonic()
        for connection in [each for each in self.connections if each.idle_s(now) > IDLE_S]:
            connection.transport.close()

    def _start_some(self) -> None:
        turn = [self._waiting.popleft() for _ in range(min(_STARTS, len(self._waiting)))]
        if self._waiting:
            asyncio.get_running_loop().call_soon(self._start_some)
        for start in turn:
            start()
