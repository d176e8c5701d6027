"""Reads the runners' totals once a second, so that a page has rates from the moment it opens."""

import time
from collections import deque
from typing import NoReturn

import anyio
from aiohttp import web

from slotwise.supervisor.fleet import Fleet, Resident
from slotwise.supervisor.replica import Replica
from slotwise_protocol.messages import Stats

_EVERY_S = 1.0
_READINGS = 120
# A rate spans this many, as one step of prefill can take seconds.
_SPAN = 5


class Pace:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._readings: dict[Resident, deque[tuple[float, Stats]]] = {}
        # For each replica that has running sequences: its steps, and when they were first seen.
        self._steps: dict[Replica, tuple[int, float]] = {}

    async def run(self) -> NoReturn:
        while True:
            self._read(time.monotonic())
            await anyio.sleep(_EVERY_S)

    def rates(self, resident: Resident, total: str) -> list[float]:
        """How fast a total of `Stats` grew, a second, at each reading. The latest is last."""
        points = [(at, getattr(stats, total)) for at, stats in self._readings.get(resident, ())]
        spans = ((points[max(0, end - _SPAN)], points[end]) for end in range(1, len(points)))
        return [round((count - first) / (at - began), 1) for (began, first), (at, count) in spans]

    def stuck_s(self, replica: Replica) -> float:
        """For how long it has had running sequences and ended no step."""
        return time.monotonic() - self._steps[replica][1] if replica in self._steps else 0.0

    def _read(self, now: float) -> None:
        readings, steps = {}, {}
        for resident in self._fleet.residents:
            readings[resident] = self._readings.get(resident) or deque(maxlen=_READINGS)
            readings[resident].append((now, resident.supervisor.stats))
            for replica in resident.supervisor.replicas:
                if (stats := replica.stats).running:
                    count, since = self._steps.get(replica, (stats.steps, now))
                    steps[replica] = stats.steps, since if count == stats.steps else now
        self._readings, self._steps = readings, steps


PACE = web.AppKey("pace", Pace)
