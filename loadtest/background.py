"""Work that runs beside the load, on a thread of this process. Locust has a process of its own."""

import threading
from abc import ABC, abstractmethod
from concurrent.futures import ThreadPoolExecutor
from typing import Self


class Background(ABC):
    """Runs for the length of a `with` block, whose end raises any error that it met."""

    def __enter__(self) -> Self:
        self._stopping = threading.Event()
        self._executor = ThreadPoolExecutor(1)
        self._result = self._executor.submit(self.run)
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        self._executor.shutdown()
        self._result.result()

    def pause(self, duration_s: float) -> bool:
        """False when it is time to stop."""
        return not self._stopping.wait(duration_s)

    @abstractmethod
    def run(self) -> None: ...
