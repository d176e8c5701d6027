"""Takes connections as fast as they come, and starts their POST requests a few at a time.

Starting a request costs ten times as much as taking it in. Without this queue, a health probe
would wait for seconds behind a burst of thousands.
"""

import asyncio
import socket
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NoReturn, cast

import anyio

LISTEN_BACKLOG = 8192
# In one turn of the event loop.
_ACCEPTS, _STARTS = 128, 8
_OUT_OF_FILES_S = 0.1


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
    def __init__(self, http: Callable[[], asyncio.Protocol]) -> None:
        self.http = http
        # The limit on open files bounds this.
        self._waiting: deque[Callable[[], None]] = deque()

    async def admit(self, listener: socket.socket) -> NoReturn:
        """The event loop's own server takes one connection a turn, which is too few."""
        with listener:
            while True:
                await anyio.wait_readable(listener)
                connections: list[socket.socket] = []
                try:
                    while len(connections) < _ACCEPTS:
                        connections.append(listener.accept()[0])
                except (BlockingIOError, ConnectionError):
                    pass
                except OSError:
                    await anyio.sleep(_OUT_OF_FILES_S)
                await asyncio.gather(*map(self._connect, connections))

    def queue(self, start: Callable[[], None]) -> None:
        if not self._waiting:
            asyncio.get_running_loop().call_soon(self._start_some)
        self._waiting.append(start)

    async def _connect(self, connection: socket.socket) -> None:
        with suppress(OSError):
            loop = asyncio.get_running_loop()
            await loop.connect_accepted_socket(lambda: _Paced(self), connection)

    def _start_some(self) -> None:
        turn = [self._waiting.popleft() for _ in range(min(_STARTS, len(self._waiting)))]
        if self._waiting:
            asyncio.get_running_loop().call_soon(self._start_some)
        for start in turn:
            start()


class _Paced(asyncio.Protocol):
    """Stands in front of the HTTP protocol, which it makes when the first bytes come."""

    def __init__(self, doorway: Doorway) -> None:
        self._doorway = doorway
        self._http: asyncio.Protocol | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if data.startswith(b"POST "):
            self._transport.pause_reading()
            self._doorway.queue(partial(self._resume, data))
        else:
            self._pass_on(data)

    def connection_lost(self, error: Exception | None) -> None:
        if self._http:
            self._http.connection_lost(error)

    def pause_writing(self) -> None:
        if self._http:
            self._http.pause_writing()

    def resume_writing(self) -> None:
        if self._http:
            self._http.resume_writing()

    def _resume(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.resume_reading()
            self._pass_on(data)

    def _pass_on(self, data: bytes) -> None:
        if self._http is None:
            self._http = self._doorway.http()
            self._http.connection_made(self._transport)
        self._http.data_received(data)
