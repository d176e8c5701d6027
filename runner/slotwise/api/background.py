"""The calls of batches and jobs, which give way to every other request."""

import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

import anyio

from slotwise.api.service import Service
from slotwise.models.installed import Installed
from slotwise.supervisor.manager import ResidentModel
from slotwise.supervisor.supervisor import Supervisor
from slotwise_protocol.errors import SlotwiseError

T = TypeVar("T")

LAST_PRIORITY = 1000
GIVE_WAY_EVERY_S = 0.25
# A model that was used this lately is not pushed out for a batch.
_QUIET_S = 10.0


class BackgroundCalls:
    def __init__(self, service: Service) -> None:
        self._service, self._manager = service, service.manager
        self.max_choices = max(1, service.config.settings.max_queue // 4)
        self._in_flight: dict[anyio.CancelScope, ResidentModel] = {}
        self._pushed_out: set[Path] = set()

    async def run(
        self, model: Installed, choices: int, ask: Callable[[Supervisor], Awaitable[T]]
    ) -> T:
        """Raises `queue_full` if the call finds no room, or has to give way."""
        if self._has_room(model, choices):
            supervisor = self._service.supervisor(model)
            resident = self._manager.resident(model)
            assert resident
            with anyio.CancelScope() as scope:
                self._in_flight[scope] = resident
                try:
                    return await ask(supervisor)
                finally:
                    del self._in_flight[scope]
        raise SlotwiseError.queue_full()

    def give_way(self) -> None:
        """Takes back the rows that hold up an unloading or crowd a queue. They are sent again."""
        for scope, resident in self._in_flight.items():
            if resident.leaving:
                self._pushed_out.add(resident.model.path)
                scope.cancel()
            elif resident.supervisor.backlog.choices > 3 * self.max_choices:
                scope.cancel()

    def _has_room(self, model: Installed, choices: int) -> bool:
        """In the first half of the queue, or beside the models that others are using."""
        if resident := self._manager.resident(model):
            return resident.supervisor.backlog.choices + choices <= 2 * self.max_choices
        others = self._manager.residents
        if model.path in self._pushed_out or len(others) >= self._service.config.max_models:
            movable = (r for r in others if not r.pinned)
            return not any(r.busy or time.monotonic() - r.used_at < _QUIET_S for r in movable)
        return True
