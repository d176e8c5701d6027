"""Decides how many runners a model gets on this machine, and on which GPUs."""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import anyio
from msgspec.structs import replace

from slotwise.placement import host, nvidia
from slotwise.placement.nvidia import Card
from slotwise.settings import Settings
from slotwise.supervisor.crew import Crew
from slotwise.supervisor.planner import ask_plan
from slotwise.supervisor.process import RunnerProcess
from slotwise.supervisor.replica import Place
from slotwise_protocol.errors import SlotwiseError

log = logging.getLogger(__name__)

# Entries for CUDA_VISIBLE_DEVICES. A runner with none sees all that there are.
Hand = Sequence[str]
_PLAN_S = 120.0


async def staff_locally(crew: Crew, path: Path) -> SlotwiseError:
    hands = await hands_for(path, crew.settings)
    if len(hands) > 1:
        threads = crew.settings.threads or max(1, host.usable_cores() // len(hands))
        crew.settings, crew.several = replace(crew.settings, threads=threads), True
        crew.shares_host = True
    loads = [anyio.Event() for _ in hands]
    # Runners that share memory load in turn, so that each sees what the others left.
    shared = len({tuple(hand) for hand in hands}) < len(hands)
    errors: list[SlotwiseError] = []

    async def keep(index: int) -> None:
        name = f"{path.name}, replica {index + 1}" if crew.several else path.name
        if index:
            await loads[index - 1 if shared else 0].wait()
        place = Place(name, partial(RunnerProcess, path, cards=hands[index]))
        errors.append(error := await crew.keep(place, loads[index].set))
        if crew.several and crew.settings.replicas and not loads[index].is_set():
            errors.append(SlotwiseError(error.code, f"{name} did not load: {error}"))
            tasks.cancel_scope.cancel()
        elif len(errors) == len(hands):
            tasks.cancel_scope.cancel()
        else:
            log.warning("%s is given up: %s", name, error)
            loads[index].set()

    async with anyio.create_task_group() as tasks:
        for index in range(len(hands)):
            tasks.start_soon(keep, index)
        for load in loads:
            await load.wait()
        crew.loaded.set()
    return errors[-1]


async def hands_for(path: Path, settings: Settings) -> list[Hand]:
    """The cards of each runner. The first to load sets the window, so the smallest goes first."""
    count = settings.replicas
    if count == 1 or (count is None and settings.tensor_split):
        return [()]
    cards = {} if settings.gpu_layers == 0 else await anyio.to_thread.run_sync(_visible_cards)
    if count:
        hands = _dealt(list(cards), count)
        return sorted(hands, key=lambda hand: sum(cards[card].free_bytes or 0 for card in hand))
    windows = await _windows_alone(path, settings, list(cards)) if len(cards) > 1 else {}
    fitting = sorted((card for card in cards if card in windows), key=windows.__getitem__)
    return [[card] for card in fitting] if len(fitting) > 1 else [()]


def _visible_cards() -> dict[str, Card]:
    return nvidia.visible(nvidia.cards(), os.environ.get("CUDA_VISIBLE_DEVICES"))


def _dealt(cards: list[str], count: int) -> list[Hand]:
    """Neighbours stay together, as they are the likeliest to have a fast link."""
    if count > len(cards):
        return [[cards[at % len(cards)]] if cards else () for at in range(count)]
    return [cards[len(cards) * at // count : len(cards) * (at + 1) // count] for at in range(count)]


async def _windows_alone(path: Path, settings: Settings, cards: list[str]) -> dict[str, int]:
    """For each card that holds the whole model."""
    windows: dict[str, int] = {}

    async def plan_on(card: str) -> None:
        # What no card can do alone, the one runner that gets them all will do or explain.
        with suppress(SlotwiseError), anyio.move_on_after(settings.load_timeout_s or _PLAN_S):
            plan = await ask_plan(path, settings, cards=[card])
            if not plan.devices[-1].layers and not plan.cpu_experts:
                windows[card] = plan.window

    async with anyio.create_task_group() as tasks:
        for card in cards:
            tasks.start_soon(plan_on, card)
    return windows
