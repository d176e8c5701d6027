"""Takes connections as fast as they come, and starts their POST requests a few at a time.

Starting a request costs ten times as much as taking it in. Without this queue, a health probe
would wait for seconds behind a burst of thousands. In a flood of bytes all reads
join the queue, since the limit on bodies sees only what a handler has taken.
"""

import asyncio
import socket
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import anyio

from slotwise.api.connection import Connection

LISTEN_BACKLOG = 8192
# In one turn of the event loop.
_ACCEPTS, _STARTS = 128, 8
_FLOOD_BYTES = 32 << 20
_READ_BYTES, _FLOODED_READ_BYTES = 256 << 10, 4 << 10
_OUT_OF_FILES_S = 0.1
# A connection with no request for this long gives way to one that waits.
IDLE_S = 5.0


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


class Doorway:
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
