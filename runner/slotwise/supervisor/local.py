"""Plans a model's runners on this machine: how many, and on which GPUs."""

import logging
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import anyio
import msgspec
from msgspec.structs import replace

from slotwise.placement import host, nvidia
from slotwise.placement.nvidia import Card, seeing_only
from slotwise.placement.plan import MemoryPlan
from slotwise.settings import RunnerSettings, Settings
from slotwise.supervisor.process import RunnerProcess
from slotwise.supervisor.supervisor import Supervisor
from slotwise_protocol.errors import ErrorCode, Problem, SlotwiseError
from slotwise_protocol.messages import Event

log = logging.getLogger(__name__)

# Entries for CUDA_VISIBLE_DEVICES. A runner with none sees all that there are.
GpuSet = Sequence[str]
PLANNER_COMMAND = [sys.executable, "-P", "-m", "slotwise.llama.planner"]
_PLAN_S = 120.0


async def provision_locally(supervisor: Supervisor) -> SlotwiseError:
    path, settings = supervisor.path, supervisor.settings
    gpu_sets = await assign_gpus(path, settings)
    several = len(gpu_sets) > 1
    if several and not settings.threads:
        supervisor.settings = replace(
            settings, threads=max(1, host.usable_cores() // len(gpu_sets))
        )
    loads = [anyio.Event() for _ in gpu_sets]
    # Runners that share memory load in turn, so that each sees what the others left.
    shared = len(set(map(tuple, gpu_sets))) < len(gpu_sets)
    errors: list[SlotwiseError] = []

    def launch(
        cards: GpuSet, given: RunnerSettings, receive: Callable[[Event], None]
    ) -> RunnerProcess:
        up = (each.info for each in supervisor.replicas if each.state == "ready")
        others_bytes = given.others_bytes + sum(info.reserved_bytes for info in up if info)
        return RunnerProcess(path, replace(given, others_bytes=others_bytes), receive, cards)

    async def run_replica(index: int) -> None:
        name = f"{path.name}, replica {index + 1}" if several else path.name
        if index:
            await loads[index - 1 if shared else 0].wait()
        launcher = partial(launch, gpu_sets[index])
        errors.append(
            error := await supervisor.run_replica(name, launcher, loads[index].set, several)
        )
        if several and settings.replicas and not loads[index].is_set():
            errors.append(SlotwiseError(error.code, f"{name} did not load: {error}"))
            tasks.cancel_scope.cancel()
        elif len(errors) == len(gpu_sets):
            tasks.cancel_scope.cancel()
        else:
            log.warning("%s is given up: %s", name, error)
            loads[index].set()

    async with anyio.create_task_group() as tasks:
        for index in range(len(gpu_sets)):
            tasks.start_soon(run_replica, index)
        for load in loads:
            await load.wait()
        supervisor.provisioned.set()
    return errors[-1]


async def ask_plan(
    path: Path, settings: Settings, imagined: Sequence[int] = (), cards: Sequence[str] = ()
) -> MemoryPlan:
    """A child plans for GPUs of the `imagined` sizes, or these `cards`, or else all there are."""
    flags = msgspec.json.encode(settings).decode()
    command = [*PLANNER_COMMAND, str(path), flags, *map(str, imagined)]
    done = await anyio.run_process(command, check=False, env=seeing_only(cards))
    if done.returncode:
        last_words = done.stderr.decode(errors="replace").strip().splitlines()[-1:]
        message = ": ".join([f"the dry run of {path.name} died", *last_words])
        raise SlotwiseError(ErrorCode.LOAD_FAILED, message)
    plan, problem = msgspec.json.decode(done.stdout, type=tuple[MemoryPlan | None, Problem | None])
    if problem:
        raise SlotwiseError.of(problem)
    assert isinstance(plan, MemoryPlan)
    return plan


async def assign_gpus(path: Path, settings: Settings) -> list[GpuSet]:
    """The cards of each runner. The first to load sets the window, so the smallest goes first."""
    count = settings.replicas
    if count == 1 or (count is None and settings.tensor_split):
        return [()]
    cards = {} if settings.gpu_layers == 0 else await anyio.to_thread.run_sync(_visible_cards)
    if count:
        gpu_sets = _split(list(cards), count)
        return sorted(gpu_sets, key=lambda gpus: sum(cards[card].free_bytes or 0 for card in gpus))
    windows = await _windows_alone(path, settings, list(cards)) if len(cards) > 1 else {}
    fitting = sorted((card for card in cards if card in windows), key=windows.__getitem__)
    return [[card] for card in fitting] if len(fitting) > 1 else [()]


def _visible_cards() -> dict[str, Card]:
    return nvidia.visible(nvidia.cards(), os.environ.get("CUDA_VISIBLE_DEVICES"))


def _split(cards: list[str], count: int) -> list[GpuSet]:
    """Neighbours stay together, as they are the likeliest to have a fast link."""
    if count > len(cards):
        return [[cards[at % len(cards)]] if cards else () for at in range(count)]
    return [cards[len(cards) * at // count : len(cards) * (at + 1) // count] for at in range(count)]


async def _windows_alone(path: Path, settings: Settings, cards: list[str]) -> dict[str, int]:
    """For each card that holds the whole model."""
    windows: dict[str, int] = {}

    async def plan_on(card: str) -> None:
        # If no card can plan alone, one runner gets them all, and reports any error.
        with suppress(SlotwiseError), anyio.move_on_after(settings.load_timeout_s or _PLAN_S):
            plan = await ask_plan(path, settings, cards=[card])
            if not plan.devices[-1].layers and not plan.cpu_experts:
                windows[card] = plan.window

    async with anyio.create_task_group() as tasks:
        for card in cards:
            tasks.start_soon(plan_on, card)
    return windows
