"""A model on an event loop with a thread of its own, which any other thread may call.

That thread spawns every runner and lives as long as the model, as it must: on Linux a runner is
killed when the thread that spawned it ends.
"""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import CancelledError, Future
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TypeVar

from anyio.from_thread import start_blocking_portal

from slotwise.client.model import running
from slotwise.settings import Settings
from slotwise_protocol.errors import ErrorCode, SlotwiseError

T = TypeVar("T")


class Host:
    def __init__(self, path: Path, settings: Settings) -> None:
        self._process_id = os.getpid()
        self._lock = threading.Lock()
        self._closed = False
        with ExitStack() as stack:
            # Not uvloop, which refuses to spawn a process while another loop is doing so.
            self._portal = portal = stack.enter_context(start_blocking_portal(name="slotwise"))
            stack.callback(portal.call, portal.stop, True)
            self._loop = portal.call(asyncio.get_running_loop)
            self._thread = portal.call(threading.current_thread)
            loading = portal.wrap_async_context_manager(running(path, settings))
            self.model = stack.enter_context(loading)
            self._stack = stack.pop_all()

    def start(self, work: Callable[[], Awaitable[T]]) -> Future[T]:
        if os.getpid() != self._process_id:
            message = "a model cannot be used after a fork: use threads or map, or load another"
            raise SlotwiseError(ErrorCode.UNAVAILABLE, message)
        with self._lock:
            if self._closed:
                raise _closed()
            return self._portal.start_task_soon(work)

    def call(self, work: Callable[[], Awaitable[T]]) -> T:
        return result(self.start(work))

    def soon(self, clean_up: Callable[[], None]) -> None:
        """Does not wait, so the garbage collector may call it on any thread."""
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(clean_up)

    def close(self) -> None:
        if os.getpid() != self._process_id:
            # A fork has no loop thread, and would wait at exit for a live portal to answer.
            asyncio.run(self._portal.stop())
            return
        if threading.current_thread() is self._thread:
            # The garbage collector got here, and a thread cannot wait for its own end.
            threading.Thread(target=self.close).start()
            return
        with self._lock:
            self._closed = True
        self._stack.close()


def result(future: Future[T]) -> T:
    """Waits for it. Ctrl-C cancels its task."""
    try:
        return future.result()
    except CancelledError:
        raise _closed() from None
    finally:
        future.cancel()


def _closed() -> SlotwiseError:
    return SlotwiseError(ErrorCode.UNAVAILABLE, "the model was closed")
