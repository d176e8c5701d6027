"""Threads with a deep stack.

Some of libllama's splitters recurse for each character, and llguidance for each reference.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")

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
