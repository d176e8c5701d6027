"""Keeps the collector's pauses short under load, and hands memory back after it."""

import ctypes
import gc
import sys
from collections.abc import Callable
from typing import NoReturn

import anyio

_CHECK_S = 1.0


async def tend_heap(is_busy: Callable[[], bool]) -> NoReturn:
    # A full collection walks every waiting request, and by default a burst causes many.
    gc.freeze()
    # The young generations stay small, since /health waits for their collections too.
    gc.set_threshold(4000, 2, 80)
    trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: 0)
    was_busy = False
    while True:
        await anyio.sleep(_CHECK_S)
        if was_busy and not is_busy():
            _forget_names()
            gc.collect()
            trim(0)
        was_busy = is_busy()


def _forget_names() -> None:
    """Python caches the attribute names that C code looks up, and each pins a megabyte of heap."""
    if sys.version_info >= (3, 13):
        sys._clear_internal_caches()
    else:
        sys._clear_type_cache()
