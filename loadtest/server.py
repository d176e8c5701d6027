"""Starts `slotwise serve` on loopback and reads its status."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
from prometheus_client.parser import text_string_to_metric_families

from loadtest.endpoint import NETWORK_ERRORS, Endpoint
from loadtest.program import Program


class Metrics:
    def __init__(self, text: str) -> None:
        families = text_string_to_metric_families(text)
        self._samples = [sample for family in families for sample in family.samples]

    def count(self, name: str, **labels: str) -> int:
        return round(self.total(name, **labels))

    def total(self, name: str, **labels: str) -> float:
        """The sum of the samples that have these labels."""
        named = (sample for sample in self._samples if sample.name == f"slotwise_{name}")
        return sum(s.value for s in named if labels.items() <= s.labels.items())


class Server(Program):
    endpoint = Endpoint("")

    def wait_until_ready(self, api_key: str | None) -> None:
        """The server has its own deadline for loading, and exits when it passes."""
        self.endpoint = Endpoint(self.logged(r"listening on (http://\S+)\n"), api_key)
        while not self.runner():
            self.wait()

    def model(self) -> dict[str, Any]:
        """The served model as /health shows it, or nothing if there is no answer."""
        try:
            return dict(self.endpoint.json("/health")["models"][0])
        except (*NETWORK_ERRORS, LookupError, ValueError):
            return {}

    def metrics(self) -> Metrics:
        return Metrics(self.endpoint.fetch("/metrics").decode())

    def runner(self) -> psutil.Process | None:
        """The ready runner that /health names, but only if it is a child of this server."""
        model = self.model()
        if model.get("state") == "ready" and model.get("pid"):
            with suppress(psutil.NoSuchProcess):
                if (runner := psutil.Process(model["pid"])).parent() == self.process:
                    self._children.add(runner)
                    return runner
        return None


@contextmanager
def serving(model: str, flags: Sequence[str], api_key: str | None, log: Path) -> Iterator[Server]:
    # The address comes last, so that no flag or variable can move the server off loopback.
    address = ("--host", "127.0.0.1", "--port", "0")
    command = [sys.executable, "-m", "slotwise", "serve", model, *flags, *address]
    with Server.running(command, {"SLOTWISE_API_KEY": api_key} if api_key else {}, log) as server:
        server.wait_until_ready(api_key)
        yield server
