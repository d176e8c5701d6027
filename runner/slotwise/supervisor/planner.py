"""Asks a child process for a model's memory plan, as that takes libllama."""

import sys
from collections.abc import Sequence
from pathlib import Path

import anyio
import msgspec

from slotwise.placement.nvidia import seeing_only
from slotwise.placement.plan import Plan
from slotwise.settings import Settings
from slotwise_protocol.errors import ErrorCode, Problem, SlotwiseError

_COMMAND = [sys.executable, "-P", "-m", "slotwise.worker.planner"]


async def ask_plan(
    path: Path, settings: Settings, imagined: Sequence[int] = (), cards: Sequence[str] = ()
) -> Plan:
    """Plans for GPUs of the `imagined` sizes, or for these `cards`, or else for all there are."""
    flags = msgspec.json.encode(settings).decode()
    command = [*_COMMAND, str(path), flags, *map(str, imagined)]
    done = await anyio.run_process(command, check=False, env=seeing_only(cards))
    if done.returncode:
        last_words = done.stderr.decode(errors="replace").strip().splitlines()[-1:]
        message = ": ".join([f"the dry run of {path.name} died", *last_words])
        raise SlotwiseError(ErrorCode.LOAD_FAILED, message)
    plan, problem = msgspec.json.decode(done.stdout, type=tuple[Plan | None, Problem | None])
    if problem:
        raise SlotwiseError.of(problem)
    assert isinstance(plan, Plan)
    return plan
