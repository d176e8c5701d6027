"""Runs locust as a child process, where its patches and its CPU use cannot touch the monitor."""

import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from loadtest.endpoint import Endpoint
from loadtest.outcomes import Outcome, read_outcomes
from loadtest.program import CannotRun, last_lines
from loadtest.workloads import Workload

_LOCUSTFILE = Path(__file__).resolve().with_name("locustfile.py")
_PATIENT_USERS = ("StreamingUser", "PlainUser", "SharedPrefixUser")
_SPARE_FILES = 256
# For locust to start, connect and stop.
_SLACK_S = 60.0
_POLL_S = 0.1


@dataclass(frozen=True)
class Plan:
    workload: Workload
    users: int
    deadline_s: float
    # None for a burst.
    duration_s: int | None = None
    most_requests: int | None = None

    def flags(self) -> list[str]:
        flags = [f"--users={self.users}", f"--spawn-rate={self.users}", *self.workload.flags()]
        flags += [f"--deadline={self.deadline_s}", "--exact-length"]
        if self.duration_s is None:
            return [*flags, "--at-once", *_PATIENT_USERS]
        flags.append(f"--run-time={self.duration_s}")
        return [*flags, f"--requests={self.most_requests}"] if self.most_requests else flags


def generate(
    plan: Plan, endpoint: Endpoint, model: str, folder: Path, go_on: Callable[[], bool]
) -> tuple[list[Outcome], bool]:
    """The outcomes, and whether locust ran to its end."""
    _raise_file_limit(plan.users + _SPARE_FILES)
    log, outcomes = folder / "locust.log", folder.resolve() / "outcomes.jsonl"
    outcomes.write_bytes(b"")
    command = [sys.executable, "-m", "locust", "-f", str(_LOCUSTFILE), "--headless"]
    command += [f"--host={endpoint.url}", f"--model={model}", f"--outcomes={outcomes}"]
    env = {name: value for name, value in os.environ.items() if not name.startswith("LOCUST_")}
    with log.open("wb") as output:
        locust = subprocess.Popen(
            [*command, "--only-summary", *plan.flags()],
            cwd=_LOCUSTFILE.parent.parent,
            env=env | {"LOCUST_API_KEY": endpoint.api_key or ""},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    try:
        limit = time.monotonic() + (plan.duration_s or 0) + plan.deadline_s + _SLACK_S
        while locust.poll() is None and go_on() and time.monotonic() < limit:
            time.sleep(_POLL_S)
    finally:
        locust.kill()
        locust.wait()
    if not (ended := read_outcomes(outcomes)):
        raise CannotRun(f"locust sent nothing:\n{last_lines(log)}")
    # Locust exits with 1 for a loss, but also for an error of its own.
    any_lost = any(outcome.verdict == "lost" for outcome in ended)
    return ended, locust.returncode == int(any_lost)


def _raise_file_limit(files: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard != resource.RLIM_INFINITY and hard < files:
        raise CannotRun(f"this load needs {files} open files, but `ulimit -Hn` is {hard}")
    if soft != resource.RLIM_INFINITY and soft < files:
        resource.setrlimit(resource.RLIMIT_NOFILE, (files, hard))
