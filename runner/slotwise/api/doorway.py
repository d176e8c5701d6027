"""Accepts connections as fast as they come, and starts their requests a few at a time.

Starting a request costs ten times as much as accepting it. Without this queue, a health probe
would wait for seconds behind a burst of thousands.
"""

import asyncio
import socket
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import anyio

LISTEN_BACKLOG = 8192
# Of connections, in one turn of the event loop.
_ACCEPTS, _STARTS = 512, 8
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
        if hasattr(socket, "TCP_DEFER_ACCEPT"):
            # A connection then comes with its first bytes, which tell a probe from a request.
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, 1)
        port = listener.getsockname()[1]
        sockets.append(listener)
    return sockets


async def admit(listener: socket.socket, protocol: Callable[[], asyncio.Protocol]) -> NoReturn:
    # The limit on open files bounds this.
    waiting: deque[socket.socket] = deque()

    async def start(connection: socket.socket) -> None:
        with suppress(OSError):
            await asyncio.get_running_loop().connect_accepted_socket(protocol, connection)

    with listener:
        while True:
            if not waiting:
                await anyio.wait_readable(listener)
            if not _accept(listener, waiting) and not waiting:
                await anyio.sleep(_OUT_OF_FILES_S)
            turn = [waiting.popleft() for _ in range(min(_STARTS, len(waiting)))]
            await asyncio.gather(*map(start, turn))


def _accept(listener: socket.socket, waiting: deque[socket.socket]) -> bool:
    """False if the system has no room for another connection."""
    for _ in range(_ACCEPTS):
        try:
            connection, _ = listener.accept()
        except (BlockingIOError, ConnectionError):
            break
        except OSError:
            return False
        connection.setblocking(False)
        first_bytes = b""
        with suppress(OSError):
            first_bytes = connection.recv(4, socket.MSG_PEEK)
        if first_bytes == b"GET ":
            waiting.appendleft(connection)
        else:
            waiting.append(connection)
    return True
