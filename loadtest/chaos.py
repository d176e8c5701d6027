"""Kills the runner on a schedule, and now and then freezes it in between."""

import signal
import time
from contextlib import suppress
from itertools import count

import psutil

from loadtest.monitor import Pause
from loadtest.servers import SlotwiseProcess

_POLL_S = 0.05


class Chaos:
    def __init__(
        self, server: SlotwiseProcess, period_s: float | None, kills_per_freeze: int
    ) -> None:
        self.kills = self.freezes = 0
        self._server = server
        self._period_s = period_s
        self._kills_per_freeze = kills_per_freeze
        self._last_victim: psutil.Process | None = None

    def run(self, pause: Pause) -> None:
        if (period_s := self._period_s) is None:
            return
        while not self._server.model().get("requests"):
            if not pause(_POLL_S):
                return
        due = time.monotonic()
        for turn in count():
            due = max(due + period_s, time.monotonic())
            if not self._strike(pause, signal.SIGKILL, due, period_s / 3):
                return
            self.kills += 1
            if self._kills_per_freeze and turn % self._kills_per_freeze == 0:
                self.freezes += self._strike(pause, signal.SIGSTOP, due, period_s / 3)

    def _strike(self, pause: Pause, how: signal.Signals, due: float, least_life_s: float) -> bool:
        """Waits for a new runner, since finding and replacing a frozen one is the server's job.

        Then it lets it work: if no runner lives to make a token, no server can answer.
        """
        while pause(_POLL_S):
            runner = self._server.runner()
            if runner is None or runner == self._last_victim:
                continue
            if not pause(max(due - time.monotonic(), least_life_s)):
                break
            if runner == self._server.runner():
                with suppress(psutil.NoSuchProcess):
                    runner.send_signal(how)
                    self._last_victim = runner
                    return True
        return False
