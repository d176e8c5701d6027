"""Threads with a deep stack, and the stopwatch that shows when one has stalled."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")

# Some of libllama's splitters recurse for each character, and llguidance for each reference.
STACK_BYTES = 256 << 20
# The size is a setting of the whole process.
_starting = threading.Lock()


def deep_thread(work: Callable[..., T], *arguments: object) -> Future[T]:
    """Unlike an executor's thread, it does not keep the process from exiting."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work(*arguments))
        # A panic in Rust is no Exception.
        except BaseException as error:
            future.set_exception(error)

    with _starting:
        usual = threading.stack_size(STACK_BYTES)
        threading.Thread(target=run, daemon=True).start()
        threading.stack_size(usual)
    return future


class Stopwatch:
    """Shows another thread how long the present call has taken."""

    def __init__(self) -> None:
        self._began: float | None = None

    def __enter__(self) -> None:
        self._began = time.monotonic()

    def __exit__(self, *_: object) -> None:
        self._began = None

    @property
    def elapsed_s(self) -> float:
        began = self._began
        return 0.0 if began is None else time.monotonic() - began
