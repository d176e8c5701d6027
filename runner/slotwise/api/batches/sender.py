"""Sends a batch's lines to their models, giving way to every other request."""

import time
from contextlib import suppress
from pathlib import Path

import anyio

from slotwise.api.batches.records import Batch
from slotwise.api.body import MAX_BODY_BYTES
from slotwise.api.model_client import ModelClient
from slotwise.api.openai.endpoints import answer_line
from slotwise.api.service import Service
from slotwise.jobs.batch_lines import BatchLine
from slotwise.jobs.rows import RowError
from slotwise.models.installed import Installed
from slotwise.request.openai import Json
from slotwise.supervisor.manager import ResidentModel
from slotwise_protocol.errors import ErrorCode, SlotwiseError

_LAST_PRIORITY = 1000
# A model that was used this lately is not pushed out for a batch.
_QUIET_S = 10.0


class LineSender:
    def __init__(self, service: Service, batch: Batch) -> None:
        self._batch = batch
        self._service, self._manager = service, service.manager
        self.max_choices = max(1, service.config.settings.max_queue // 4)
        self._in_flight: dict[anyio.CancelScope, ResidentModel] = {}
        self._pushed_out: set[Path] = set()
        # By name, the error of a model that did not load, so that each row need not try it.
        self._unloadable: dict[str, SlotwiseError] = {}

    async def send(self, line: BatchLine, seed: int) -> Json | SlotwiseError:
        choices = line.choices
        if len(line.body) > MAX_BODY_BYTES:
            raise RowError("invalid_request", f"the body is over {MAX_BODY_BYTES:,} bytes")
        if choices > self.max_choices:
            cause = f"it asks for {choices:,} answers, and a batch may queue {self.max_choices:,}"
            raise RowError("invalid_request", f"{cause}, a quarter of --max-queue")
        name = line.model
        if name not in self._batch.models:
            return await self._why_unbound(name)
        if name in self._unloadable:
            return self._unloadable[name]
        model = await self._bound(name)
        try:
            reply = await self._ask(model, line, choices, seed)
        except SlotwiseError as error:
            # A model that has loaded before can load again, so the batch waits for it.
            served = model is self._service.config.served
            is_retried = served and error.code == ErrorCode.LOAD_FAILED
            may_load = is_retried or name in self._batch.answered
            if may_load or error.code not in (ErrorCode.LOAD_FAILED, ErrorCode.BAD_MODEL):
                raise
            return self._unloadable.setdefault(name, error)
        self._batch.answered.add(name)
        return reply

    async def _why_unbound(self, name: str) -> SlotwiseError:
        try:
            await self._service.find(name)
        except SlotwiseError as error:
            return error
        message = f"model {name!r} was not there when the batch was created"
        return SlotwiseError(ErrorCode.MODEL_NOT_FOUND, message, "model")

    async def _bound(self, name: str) -> Installed:
        """A pull or a removal can change what a name means, even while the batch runs."""
        with suppress(SlotwiseError):
            if (model := await self._service.find(name)).identity == self._batch.models[name]:
                return model
        raise other_model(name)

    async def _ask(self, model: Installed, line: BatchLine, choices: int, seed: int) -> Json:
        if self._has_room(model, choices):
            supervisor = self._service.supervisor(model)
            client = ModelClient(model, lambda: supervisor, self._service.metrics)
            resident = self._manager.resident(model.path)
            assert resident
            with anyio.CancelScope() as scope:
                self._in_flight[scope] = resident
                try:
                    return await answer_line(client, line, seed, _LAST_PRIORITY)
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
        if resident := self._manager.resident(model.path):
            return resident.supervisor.backlog.choices + choices <= 2 * self.max_choices
        others = self._manager.residents
        if model.path in self._pushed_out or len(others) >= self._service.config.max_models:
            movable = (r for r in others if not r.pinned)
            return not any(r.busy or time.monotonic() - r.used_at < _QUIET_S for r in movable)
        return True


def other_model(name: str) -> SlotwiseError:
    message = (
        f"on this server, {name!r} is not the model that the batch was created for. "
        "The batch runs only on a server that has that model"
    )
    return SlotwiseError(ErrorCode.MODEL_NOT_FOUND, message, "model")
