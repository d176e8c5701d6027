"""Starts `slotwise serve` on loopback, reads its status, and leaves nothing of it behind."""

import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
from prometheus_client.parser import text_string_to_metric_families

from loadtest.endpoint import NETWORK_ERRORS, Endpoint

_POLL_S = 0.05
_STOP_S = 10.0


class CannotRun(Exception):
    """There is no load to report on."""


class Metrics:
    def __init__(self, text: str) -> None:
        families = text_string_to_metric_families(text)
        self._samples = [sample for family in families for sample in family.samples]

    def count(self, name: str, **labels: str) -> int:
        """The sum of the samples that have these labels."""
        named = (sample for sample in self._samples if sample.name == f"slotwise_{name}")
        return round(sum(s.value for s in named if labels.items() <= s.labels.items()))


class Server:
    def __init__(self, process: subprocess.Popen[bytes], log: Path) -> None:
        self.process = psutil.Process(process.pid)
        self.endpoint = Endpoint("")
        self._popen = process
        self._log = log
        self._runners: set[psutil.Process] = set()

    @property
    def alive(self) -> bool:
        return self._popen.poll() is None

    def wait_until_ready(self, api_key: str | None) -> None:
        """The server has its own deadline for loading, and exits when it passes."""
        while self.alive:
            if match := re.search(rb"listening on (http://\S+)\n", self._log.read_bytes()):
                self.endpoint = Endpoint(match[1].decode(), api_key)
                if self.runner():
                    return
            time.sleep(_POLL_S)
        raise CannotRun(f"the server did not start:\n{last_lines(self._log)}")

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
                    self._runners.add(runner)
                    return runner
        return None

    def stop(self) -> None:
        with suppress(psutil.NoSuchProcess):
            self._runners.update(self.process.children(recursive=True))
        self._popen.send_signal(signal.SIGINT)
        try:
            with suppress(subprocess.TimeoutExpired):
                self._popen.wait(_STOP_S)
        finally:
            self._popen.kill()
            self._popen.wait()
            # A frozen runner cannot see that its server is gone. psutil skips a reused pid.
            for runner in self._runners:
                with suppress(psutil.NoSuchProcess):
                    runner.kill()


@contextmanager
def serving(model: str, flags: Sequence[str], api_key: str | None, log: Path) -> Iterator[Server]:
    # The address comes last, so that no flag or variable can move the server off loopback.
    address = ("--host", "127.0.0.1", "--port", "0")
    with log.open("wb") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", "slotwise", "serve", model, *flags, *address],
            env=os.environ | ({"SLOTWISE_API_KEY": api_key} if api_key else {}),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    server = Server(process, log)
    try:
        server.wait_until_ready(api_key)
        yield server
    finally:
        server.stop()


def last_lines(log: Path) -> str:
    return "\n".join(log.read_text(errors="replace").splitlines()[-10:])
