"""Shows another thread how long the present call has taken, so that a stall can be seen."""

import time


class Stopwatch:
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
