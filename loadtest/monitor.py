"""Watches a server while it is under load, from a thread of this process."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import NamedTuple, TypeVar

import psutil

from loadtest.servers import SlotwiseProcess

T = TypeVar("T")
# Waits so many seconds, and tells whether to go on.
Pause = Callable[[float], bool]


@contextmanager
def in_background(work: Callable[[Pause], None]) -> Iterator[None]:
    """The end of the `with` block stops the work, and raises any error that it met."""
    stopping = threading.Event()
    with ThreadPoolExecutor(1) as executor:
        result = executor.submit(work, lambda duration_s: not stopping.wait(duration_s))
        try:
            yield
        finally:
            stopping.set()
    result.result()


@contextmanager
def sampling(take: Callable[[], T], period_s: float) -> Iterator[list[T]]:
    """The list grows as the `with` block runs, and has a sample from each end of it."""
    samples = [take()]

    def work(pause: Pause) -> None:
        while pause(period_s):
            samples.append(take())
        samples.append(take())

    with in_background(work):
        yield samples


def rss_bytes(processes: Iterable[psutil.Process]) -> int:
    total = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total


class HealthSample(NamedTuple):
    at: float
    health_s: float
    answered: bool
    requests: int
    # Without the runner.
    rss_bytes: int


def check_health(server: SlotwiseProcess) -> HealthSample:
    """Connects anew, as a probe does, so that a wait in the listen queue counts."""
    began = time.monotonic()
    model = server.model()
    took_s = time.monotonic() - began
    memory = rss_bytes([server.process])
    return HealthSample(began, took_s, bool(model), model.get("requests", 0), memory)
