"""Runs the unfinished batches of the data folder, one at a time and oldest first."""

import heapq
import logging
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import IO, Literal

import anyio
from aiohttp import web
from anyio.abc import TaskGroup
from anyio.to_thread import run_sync

from slotwise.api.batches.records import Batch, BatchError, BatchErrors
from slotwise.api.batches.run import BatchRun
from slotwise.api.batches.sender import LineSender, other_model
from slotwise.api.batches.store import RecordError, Store
from slotwise.api.service import Service
from slotwise_protocol.errors import ErrorCode, SlotwiseError

# `elsewhere` is with another server, and `no_model` names models that this one does not have.
BatchState = Literal["running", "queued", "paused", "elsewhere", "no_model", "ended"]

_MAX_ENDED = 4

log = logging.getLogger(__name__)

# For batches that another server has left, and for those that are paused.
_LOOK_EVERY_S = 2.0
_MAX_PAUSE_S = 120.0


class BatchStates:
    """What the dispatcher last saw of each batch, so that watching them takes no disk."""

    def __init__(self) -> None:
        self.unfinished: dict[str, tuple[Batch, BatchState]] = {}
        self._ended: dict[str, Batch] = {}

    def note(self, batch: Batch, state: BatchState) -> None:
        if batch.live:
            self.unfinished[batch.id] = batch, state
            return
        self.unfinished.pop(batch.id, None)
        self._ended[batch.id] = batch
        if len(self._ended) > _MAX_ENDED:
            del self._ended[next(iter(self._ended))]

    def keep_only(self, ids: Iterable[str]) -> None:
        """Forgets those that another server has finished."""
        self.unfinished = {id: self.unfinished[id] for id in ids if id in self.unfinished}

    def listed(self, most: int) -> list[tuple[Batch, BatchState]]:
        """The running ones and the oldest others, `most` in all. Then those that ended last."""
        entries = self.unfinished.values()
        first = heapq.nsmallest(most, entries, key=lambda e: (e[1] != "running", e[0].id))
        return [*first, *((batch, "ended") for batch in reversed(self._ended.values()))]


class Dispatcher:
    def __init__(self, service: Service) -> None:
        self.store = Store(service.config.data_dir, service.config.api_key)
        self.states = BatchStates()
        self._service = service
        self._held: set[str] = set()
        self._answering: str | None = None
        # For each paused batch, how long its pause is and when it ends.
        self._pauses: dict[str, tuple[float, float]] = {}
        self._changed = anyio.Event()
        self._running = anyio.CancelScope()

    async def run(self) -> None:
        with self._running:
            with suppress(OSError):
                await run_sync(self.store.settle_heir)
                await run_sync(self.store.sweep)
            async with anyio.create_task_group() as tasks:
                while True:
                    self._changed = anyio.Event()
                    with suppress(OSError):
                        self.states.keep_only(ids := await run_sync(self.store.unfinished))
                        for id in ids:
                            # Requests for a batch that cannot be read say why.
                            with suppress(RecordError, OSError):
                                await self._consider(id, tasks)
                    with anyio.move_on_after(_LOOK_EVERY_S):
                        await self._changed.wait()

    def wake(self) -> None:
        self._changed.set()

    def stop(self) -> None:
        """Rows in flight are dropped, and run again at the next start."""
        self._running.cancel()

    async def bind(self, batch: Batch, names: Iterable[str]) -> None:
        """Ties the batch to the models that these names mean now."""
        for name in names:
            with suppress(SlotwiseError):
                model = await self._service.find(name)
                batch.models[name] = model.identity
                if batch.version > 1:
                    batch.sampling[name] = model.sampling

    async def missing_model(self, batch: Batch) -> SlotwiseError | None:
        """Why this server cannot run the batch, if one of its models is not here."""
        for name, wanted in batch.models.items():
            with suppress(SlotwiseError):
                model = await self._service.find(name)
                if wanted in (model.identity, model.name):
                    continue
            return other_model(name)
        return None

    def resume(self, id: str) -> None:
        self._pauses.pop(id, None)
        self.wake()

    async def _consider(self, id: str, tasks: TaskGroup) -> None:
        if id in self._held or time.monotonic() < self._pauses.get(id, (0, 0))[1]:
            return
        batch = await run_sync(self.store.load, Batch, id)
        needs_model = batch.status == "in_progress"
        if needs_model and self._answering:
            self.states.note(batch, "queued")
        elif needs_model and await self.missing_model(batch):
            self.states.note(batch, "no_model")
        elif lock := await run_sync(self.store.claim, id):
            self._held.add(id)
            self._answering = id if needs_model else self._answering
            tasks.start_soon(self._hold, id, lock)
        else:
            self.states.note(batch, "elsewhere")

    async def _hold(self, id: str, lock: IO[bytes]) -> None:
        with lock:
            try:
                # Read again: the last holder may have ended it since.
                if (batch := await run_sync(self.store.load, Batch, id)).live:
                    self.states.note(batch, "running")
                    if batch.version == 1 and not await self.missing_model(batch):
                        # It knows its models by name. From here on they are these.
                        await self.bind(batch, list(batch.models))
                        await run_sync(self.store.save, batch)
                    await BatchRun(self.store, batch, LineSender(self._service, batch)).to_end()
                    log.info("%s is %s", id, batch.status)
                self.states.note(batch, "ended")
                await run_sync(self.store.close_work, id)
                self._pauses.pop(id, None)
            except Exception as error:
                await self._pause(id, error)
            finally:
                self._held.remove(id)
                self._answering = None if self._answering == id else self._answering
                self.wake()

    async def _pause(self, id: str, error: Exception) -> None:
        """No row is to blame, and none that has finished is lost."""
        pause_s = min(2 * self._pauses.get(id, (1, 0))[0], _MAX_PAUSE_S)
        self._pauses[id] = pause_s, time.monotonic() + pause_s
        known = isinstance(error, SlotwiseError | RecordError | OSError)
        log.warning("%s is paused for %.0f s: %s", id, pause_s, error, exc_info=not known)
        with suppress(RecordError, OSError):
            batch = await run_sync(self.store.load, Batch, id)
            self.states.note(batch, "paused")
            batch.errors = BatchErrors(
                [BatchError(ErrorCode.UNAVAILABLE, f"paused, to go on later: {error}")]
            )
            await run_sync(self.store.save, batch)


DISPATCHER = web.AppKey("dispatcher", Dispatcher)
