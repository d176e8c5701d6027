"""Percentiles of recent requests, which histograms that only grow cannot give."""

import math
import time

from slotwise.supervisor.backlog import RingBuffer

_MAX_SAMPLES = 1000
_RECENT_S = 300.0


class Latency:
    def __init__(self) -> None:
        self._noted_at, self._took_s = RingBuffer(_MAX_SAMPLES), RingBuffer(_MAX_SAMPLES)

    def note(self, took_s: float) -> None:
        self._noted_at.append(time.monotonic())
        self._took_s.append(took_s)

    def summary(self) -> dict[str, float] | None:
        since = time.monotonic() - _RECENT_S
        samples = zip(self._noted_at, self._took_s, strict=True)
        times_s = sorted(took_s for at, took_s in samples if at > since)
        if not (count := len(times_s)):
            return None
        median_s, p99_s = (times_s[math.ceil(count * share) - 1] for share in (0.5, 0.99))
        return {"count": count, "median_s": median_s, "p99_s": p99_s}
