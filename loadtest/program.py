"""Starts a server's process, and leaves nothing of it behind."""

import os
import re
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

import psutil

_POLL_S = 0.05
_STOP_S = 10.0


class CannotRun(Exception):
    """There is no load to report on."""


class Program:
    def __init__(self, process: subprocess.Popen[bytes], log: Path) -> None:
        self.process = psutil.Process(process.pid)
        self._popen = process
        self._log = log
        self._children: set[psutil.Process] = set()

    @classmethod
    @contextmanager
    def running(
        cls, command: Sequence[str], env: Mapping[str, str], log: Path, grace_s: float = _STOP_S
    ) -> Iterator[Self]:
        with log.open("wb") as out:
            process = subprocess.Popen(
                command, env={**os.environ, **env}, stdin=subprocess.DEVNULL, stdout=out, stderr=out
            )
        program = cls(process, log)
        try:
            yield program
        finally:
            program._stop(grace_s)

    @property
    def alive(self) -> bool:
        return self._popen.poll() is None

    def wait(self) -> None:
        """One turn of a loop that waits for the program to start."""
        if not self.alive:
            raise CannotRun(f"the server did not start:\n{last_lines(self._log)}")
        time.sleep(_POLL_S)

    def logged(self, pattern: str) -> str:
        """Waits until the log matches, and gives the first group."""
        while not (match := re.search(pattern, self._log.read_text(errors="replace"))):
            self.wait()
        return match[1]

    def tree(self) -> list[psutil.Process]:
        with suppress(psutil.NoSuchProcess):
            self._children.update(self.process.children(recursive=True))
        return [self.process, *self._children]

    def _stop(self, grace_s: float) -> None:
        self.tree()
        self._popen.send_signal(signal.SIGINT)
        try:
            with suppress(subprocess.TimeoutExpired):
                self._popen.wait(grace_s)
        finally:
            self._popen.kill()
            self._popen.wait()
            # A frozen child cannot see that its server is gone. psutil skips a reused pid.
            for child in self._children:
                with suppress(psutil.NoSuchProcess):
                    child.kill()


def interrupt_on_signals() -> None:
    """Makes every request to end a KeyboardInterrupt, so that servers are stopped on the way."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # Under nohup, a hang-up stays ignored.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)


def last_lines(log: Path) -> str:
    return "\n".join(log.read_text(errors="replace").splitlines()[-10:])
