"""Races slotwise on a GPU, and checks its exactness, memory, scores and conduct under overload."""

import os
import signal
import sys
import time
from argparse import ArgumentParser, Namespace
from contextlib import closing, suppress
from pathlib import Path

from gevent import get_hub, monkey  # type: ignore[import-untyped]

from loadtest.answers import NotWhole
from loadtest.command import (
    NETWORK_ERRORS,
    CannotRun,
    exit_status,
    ignore_variables,
    positive,
    program,
)
from loadtest.gpu.checks import CHECKS, GpuCheck
from loadtest.gpu.prompts import WORKLOADS
from loadtest.gpu.report import Finding, GpuReport

# Kept back, to stop what is running.
_LAST_S = 5


class OutOfTime(BaseException):
    """The alarm raises it anywhere, so no `except Exception` may catch it."""


def main() -> int:
    options = _parse()
    os.environ.pop("SLOTWISE_API_KEY", None)  # the checks send no key
    ignore_variables("LLAMA_ARG_")
    options.out.mkdir(parents=True, exist_ok=True)
    # From here on, a client that waits for its socket lets the others run.
    monkey.patch_socket(dns=False)
    # These reach the main greenlet from whichever they are raised in, with no traceback.
    get_hub().NOT_ERROR += KeyboardInterrupt, OutOfTime
    get_hub().SYSTEM_ERROR += (OutOfTime,)
    signal.signal(signal.SIGALRM, _out_of_time)
    signal.alarm(max(1, round(60 * options.minutes) - _LAST_S))
    report = GpuReport(options.out)
    with closing(check := GpuCheck(options, report)):
        steps = check.steps()
        report.findings = dict.fromkeys(steps, Finding("FAILED", "Time ran out"))
        if "peer" in steps:
            # A slow peer is no fault of slotwise's.
            report.findings["peer"] = Finding("skipped", "Time ran out before it had run them all")
        with suppress(OutOfTime):
            check.prepare()
            for name, step in steps.items():
                began = time.monotonic()
                try:
                    finding = step()
                except (CannotRun, NotWhole, *NETWORK_ERRORS) as error:
                    finding = Finding("FAILED", " ".join(str(error).split()))
                report.add_finding(name, finding._replace(took_s=time.monotonic() - began))
        signal.alarm(0)
    print(report.write(), end="")
    return int(any(finding.result == "FAILED" for finding in report.findings.values()))


def _out_of_time(*_: object) -> None:
    raise OutOfTime


def _parse() -> Namespace:
    parser = ArgumentParser("python -m loadtest.gpu", description=__doc__, allow_abbrev=False)
    add, real = parser.add_argument, positive(float)
    add(
        "model", nargs="?", metavar="MODEL", help="by default, random weights in Llama-3-8B's shape"
    )
    add("--out", type=Path, required=True, metavar="FOLDER", help="for the report and the logs")
    add("--only", nargs="+", choices=CHECKS, default=CHECKS, help="these checks")
    add("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS, help="for the race")
    add("--llama-server", type=program, metavar="PATH", help="the peer in the race")
    add("--minutes", type=real, default=6.0, help="the time within which it ends (6)")
    add("--scale", type=real, default=1.0, metavar="X", help="multiplies all counts, to rehearse")
    return parser.parse_args()


if __name__ == "__main__":
    sys.exit(exit_status("gpu", main))
