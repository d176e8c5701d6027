"""Takes finished rows to the journal and on to the output, in batches and off the event loop."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio

from slotwise.jobs.journal import Journal
from slotwise.jobs.output import Output
from slotwise.jobs.task import Attempt, Result

SAVE_EVERY_S = 0.2
MAX_UNSAVED = 1024


class Recorder:
    def __init__(self, journal: Journal, output: Output) -> None:
        self._journal, self._output = journal, output
        self._unsaved: list[tuple[Attempt, Result]] = []
        self._saving = anyio.Lock()

    @asynccontextmanager
    async def saving(self) -> AsyncIterator[None]:
        """However the block ends, what was added is saved."""
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._keep_saving)
                yield
                tasks.cancel_scope.cancel()
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        finally:
            with anyio.CancelScope(shield=True):
                await self._save()
                await anyio.to_thread.run_sync(self._output.settle, self._journal)

    async def add(self, attempt: Attempt, result: Result) -> None:
        """Waits if the disk is behind."""
        self._unsaved.append((attempt, result))
        if len(self._unsaved) >= MAX_UNSAVED:
            await self._save(at_least=MAX_UNSAVED)

    async def _keep_saving(self) -> None:
        while True:
            await anyio.sleep(SAVE_EVERY_S)
            await self._save()

    async def _save(self, at_least: int = 1) -> None:
        async with self._saving:
            if len(self._unsaved) >= at_least:
                finished, self._unsaved = self._unsaved, []
                with anyio.CancelScope(shield=True):
                    await anyio.to_thread.run_sync(self._write, finished)

    def _write(self, finished: list[tuple[Attempt, Result]]) -> None:
        self._journal.record(finished)
        self._output.extend(self._journal)
