"""Keeps a thread that goes through a large file from holding up the server."""

import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from anyio.from_thread import check_cancelled

T = TypeVar("T")

_TURN_S = 0.005
_REST_S = 0.0005


def paced(items: Iterable[T]) -> Iterator[T]:
    """Ends with its task's cancellation, so that a shutdown need not wait for the file's end."""
    rest_at = 0.0
    for item in items:
        if time.monotonic() >= rest_at:
            check_cancelled()
            # Quick reads drop the GIL and win it straight back, which starves the event loop.
            time.sleep(_REST_S)
            rest_at = time.monotonic() + _TURN_S
        yield item
