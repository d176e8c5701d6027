"""Bounds the output that is held in memory for all clients together."""

import time
from collections.abc import Collection
from typing import NoReturn

import anyio

from slotwise.api.connection import Connection
from slotwise_protocol.errors import ErrorCode, SlotwiseError

# For clients that have fallen behind in reading.
MAX_UNSENT_BYTES = 256 << 20
# For all other answers, from their first token until they are sent.
MAX_ANSWER_BYTES = 256 << 20
# A client that takes nothing for this long has gone, whatever its socket says.
WRITE_TIMEOUT_S = 60.0
# Even the fastest reader needs a moment for a large response.
_GRACE_S = 2.0
_EVERY_S = 0.5


async def limit_output(connections: Collection[Connection]) -> NoReturn:
    while True:
        await anyio.sleep(_EVERY_S)
        _limit_unsent(connections, time.monotonic())
        _limit_answers(connections)


def _limit_unsent(connections: Collection[Connection], now: float) -> None:
    """Drops first those that have held the most for the longest without reading."""
    behind: list[tuple[float, int, Connection]] = []
    for connection in list(connections):
        if (stalled_s := connection.stalled_s(now)) > WRITE_TIMEOUT_S:
            connection.transport.abort()
        elif connection.blocked_at and now - connection.blocked_at > _GRACE_S:
            # So that a response of any size gets through when it is alone.
            size_bytes = min(connection.held_bytes, MAX_UNSENT_BYTES)
            # A socket that has just taken a few bytes must not make its size count for nothing.
            behind.append(((1 + stalled_s) * size_bytes, size_bytes, connection))
    excess_bytes = sum(size_bytes for _, size_bytes, _ in behind) - MAX_UNSENT_BYTES
    behind.sort(key=lambda entry: entry[:2])
    while excess_bytes > 0 and behind:
        _, size_bytes, connection = behind.pop()
        message = f"all readers together fell over {MAX_UNSENT_BYTES:,} bytes behind their answers"
        for stream in connection.streams:
            stream.abandon(SlotwiseError(ErrorCode.SLOW_READER, message))
        if (left_bytes := connection.held_bytes) > size_bytes // 2:
            # What has been written can be taken back only with the connection.
            connection.transport.abort()
            left_bytes = 0
        excess_bytes -= size_bytes - left_bytes


def _limit_answers(connections: Collection[Connection]) -> None:
    """Ends the largest first."""
    sizes = {each: each.held_bytes for each in connections if each.streams and not each.blocked_at}
    excess_bytes = sum(sizes.values()) - MAX_ANSWER_BYTES
    if excess_bytes <= 0:
        return
    for connection in sorted(sizes, key=sizes.__getitem__, reverse=True):
        message = (
            f"the answers in progress are over {MAX_ANSWER_BYTES:,} bytes together, and this is "
            "among the largest: try again, or stream it"
        )
        for stream in connection.streams:
            stream.abandon(SlotwiseError(ErrorCode.QUEUE_FULL, message))
        if (excess_bytes := excess_bytes - sizes[connection]) <= 0:
            return
