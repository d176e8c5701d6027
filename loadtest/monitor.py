"""Samples /health and the memory of the server's own process, which leaves out the runner."""

import time
from contextlib import suppress
from dataclasses import dataclass

import psutil

from loadtest.background import Background
from loadtest.server import Server

_PERIOD_S = 0.1


@dataclass(frozen=True)
class Sample:
    at: float
    health_s: float
    answered: bool
    requests: int
    rss_bytes: int


class Monitor(Background):
    def __init__(self, server: Server) -> None:
        self.samples: list[Sample] = []
        self._server = server

    def run(self) -> None:
        with suppress(psutil.NoSuchProcess):
            while self.pause(_PERIOD_S):
                self.samples.append(sample(self._server))


def sample(server: Server) -> Sample:
    """Connects anew, as a probe does, so that a wait in the listen queue counts."""
    began = time.monotonic()
    model = server.model()
    took_s = time.monotonic() - began
    rss_bytes = server.process.memory_info().rss
    return Sample(began, took_s, bool(model), model.get("requests", 0), rss_bytes)
