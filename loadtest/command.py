"""What every command here shares: its errors, its exit status and its argument types."""

import math
import os
import shutil
import signal
import subprocess
import sys
from argparse import ArgumentTypeError
from collections.abc import Callable, Mapping, Sequence
from http.client import HTTPException
from pathlib import Path

from slotwise import SlotwiseError

NETWORK_ERRORS = (OSError, HTTPException)


class CannotRun(Exception):
    """There is no load to report on."""


def exit_status(name: str, command: Callable[[], int]) -> int:
    """Any request to end becomes a KeyboardInterrupt, so that servers are stopped on the way."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # Under nohup, a hang-up stays ignored.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    try:
        return command()
    except KeyboardInterrupt:
        print(f"{name}: interrupted", file=sys.stderr)
        return 130
    except (CannotRun, SlotwiseError, *NETWORK_ERRORS) as error:
        print(f"{name}: {error}", file=sys.stderr)
        return 2


def output_of(what: str, command: Sequence[object], env: Mapping[str, str] | None = None) -> bytes:
    done = subprocess.run(
        [*map(str, command)], env={**os.environ, **(env or {})}, capture_output=True
    )
    if done.returncode:
        raise CannotRun(f"{what} failed: {excerpt(done.stderr[-200:])}")
    return done.stdout


def excerpt(data: bytes) -> str:
    return " ".join(data.decode(errors="replace").split())[:200]


def positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < (value := kind(text)) < math.inf:
            raise ArgumentTypeError("expected a number above 0")
        return value

    return number


def program(text: str) -> Path:
    if not (found := shutil.which(text)):
        raise ArgumentTypeError(f"{text} is not a program")
    return Path(found).absolute()


def ignore_variables(*prefixes: str) -> None:
    """The user's variables would change a child's settings unseen. The model cache stays."""
    for name in [*os.environ]:
        if name.startswith(prefixes) and name != "SLOTWISE_CACHE":
            del os.environ[name]
