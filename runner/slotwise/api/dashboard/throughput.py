"""Reads the runners' totals once a second, so that a page has rates from the moment it opens."""

import time
from typing import NoReturn

import anyio
from aiohttp import web

from slotwise.api.dashboard.waits import running_at
from slotwise.supervisor.backlog import RingBuffer
from slotwise.supervisor.manager import ModelManager, ResidentModel
from slotwise.supervisor.replica import Replica

_EVERY_S = 1.0
_READINGS = 120
# A rate spans this many, as one step of prefill can take seconds.
_SPAN = 5
_TOTALS = {kind: f"{kind}_tokens" for kind in ("generated", "computed", "cached")}


class _Readings:
    def __init__(self) -> None:
        self.taken_at = RingBuffer(_READINGS)
        self.tokens = {kind: RingBuffer(_READINGS) for kind in _TOTALS}


class Throughput:
    def __init__(self, manager: ModelManager) -> None:
        self._manager = manager
        self._readings: dict[ResidentModel, _Readings] = {}
        # For each replica that has work under way: its steps, and when they were first seen.
        self._steps: dict[Replica, tuple[int, float]] = {}

    async def run(self) -> NoReturn:
        while True:
            self._read(time.monotonic())
            await anyio.sleep(_EVERY_S)

    def tokens_per_s(self, resident: ResidentModel) -> dict[str, list[float]]:
        """For each kind of token, its rate at each reading. The latest is last."""
        readings = self._readings.get(resident) or _Readings()
        return {kind: _rates(readings.taken_at, totals) for kind, totals in readings.tokens.items()}

    def stuck_s(self, replica: Replica) -> float:
        """For how long it has had work under way and ended no step."""
        return time.monotonic() - self._steps[replica][1] if replica in self._steps else 0.0

    def _read(self, now: float) -> None:
        readings, steps = {}, {}
        for resident in self._manager.residents:
            readings[resident] = own = self._readings.get(resident) or _Readings()
            own.taken_at.append(now)
            stats = resident.supervisor.stats
            for kind, totals in own.tokens.items():
                totals.append(getattr(stats, _TOTALS[kind]))
            for replica in resident.supervisor.replicas:
                if running_at(replica):
                    stats = replica.stats
                    count, since = self._steps.get(replica, (stats.steps, now))
                    steps[replica] = stats.steps, since if count == stats.steps else now
        self._readings, self._steps = readings, steps


def _rates(times: RingBuffer, totals: RingBuffer) -> list[float]:
    points = list(zip(times, totals, strict=True))
    spans = ((points[max(0, end - _SPAN)], points[end]) for end in range(1, len(points)))
    return [round((count - first) / (at - began), 1) for (began, first), (at, count) in spans]


THROUGHPUT = web.AppKey("pace", Throughput)
