"""Keeps the collector's pauses short under load, and hands memory back after it."""

import ctypes
import gc
from collections.abc import Callable
from typing import NoReturn

import anyio

_CHECK_S = 1.0


async def tend_heap(is_busy: Callable[[], bool]) -> NoReturn:
    # A full collection walks every waiting request, and by default a burst causes many.
    gc.freeze()
    gc.set_threshold(10_000, 4, 25)
    trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: 0)
    was_busy = False
    while True:
        await anyio.sleep(_CHECK_S)
        if was_busy and not is_busy():
            gc.collect()
            trim(0)
        was_busy = is_busy()
