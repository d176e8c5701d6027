"""The output file. As JSONL it is a prefix of the journal's lines, which is all its state."""

import fcntl
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from hashlib import file_digest
from pathlib import Path

import anyio

from slotwise.jobs.journal import Journal
from slotwise.jobs.rows import job_error
from slotwise.jobs.task import Attempt, Result

SAVE_EVERY_S = 0.2
MAX_UNSAVED = 1024


class Output:
    """Holds the file's lock. Until `clear` or `extend`, opening and closing leave no trace."""

    def __init__(self, path: Path, lines_path: Path | None = None) -> None:
        self.path = path
        self.lines_path = lines_path or path
        self.journal_path = Path(f"{os.path.realpath(path)}.journal")
        self._provisional = not self.lines_path.exists()
        self._rows = self._offset = 0
        self._descriptor = os.open(self.lines_path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._descriptor)
            raise job_error(f"another run is writing {path}") from None

    @property
    def files(self) -> list[Path]:
        """All that a run may replace, but for the journal."""
        return [self.lines_path]

    def follows(self, journal: Journal) -> bool:
        """Whether the file holds only the journal's rows. `extend` starts at the first torn one."""
        offset, size = 0, os.fstat(self._descriptor).st_size
        for lines in journal.lines_after(0):
            if offset >= size:
                break
            found = os.pread(self._descriptor, len(lines), offset)
            if found == lines and offset == self._offset:
                self._rows += 1
                self._offset += len(lines)
            # A power cut leaves zeros for any page that had not reached the disk.
            elif found != lines and any(
                a not in (0, b) for a, b in zip(found, lines, strict=False)
            ):
                return False
            offset += len(lines)
        return offset >= size

    def extend(self, journal: Journal) -> None:
        self._provisional = False
        for lines in journal.lines_after(self._rows):
            written = 0
            try:
                while written < len(lines):
                    written += os.pwrite(self._descriptor, lines[written:], self._offset + written)
            except OSError as error:
                os.ftruncate(self._descriptor, self._offset)  # readers get whole lines
                raise OSError(error.errno, error.strerror, str(self.lines_path)) from None
            self._rows += 1
            self._offset += written

    def settle(self, journal: Journal) -> None:
        """Brings in the rows that were replaced, and puts the file on the disk."""
        if position := journal.first_replaced():
            # The old lines must be off the disk before the journal forgets them.
            if position <= self._rows:
                self._rows, self._offset = position - 1, journal.bytes_before(position)
            self._cut()
            journal.replace()
        self.extend(journal)
        os.fsync(self._descriptor)

    def publish(self, journal: Journal) -> None:
        """Called once every row is in. Lines need nothing more."""

    def clear(self) -> None:
        self._provisional = False
        self._cut()

    def close(self) -> None:
        if self._provisional:
            self.lines_path.resolve().unlink(missing_ok=True)
        os.close(self._descriptor)

    def _cut(self) -> None:
        os.ftruncate(self._descriptor, self._offset)
        os.fsync(self._descriptor)


class ParquetOutput(Output):
    """Parquet cannot grow, so the rows gather as JSONL beside it and are converted at the end."""

    def __init__(self, path: Path) -> None:
        self._target = Path(os.path.realpath(path))
        self._draft = Path(f"{self._target}.part")
        super().__init__(path, Path(f"{self._target}.jsonl"))

    @property
    def files(self) -> list[Path]:
        return [self.path, self.lines_path, self._draft]

    def follows(self, journal: Journal) -> bool:
        return super().follows(journal) and _digest(self.path) in ("", *journal.state.published)

    def publish(self, journal: Journal) -> None:
        from slotwise.jobs.formats.parquet import write_parquet

        present, lines = _digest(self.path), _digest(self.lines_path)
        held = journal.state.published.get(present)
        if held != lines:
            try:
                write_parquet(self.lines_path, self._draft)
                sync_path(self._draft)
                # Whichever of the two files a crash leaves, the journal knows it.
                old = {present: held} if held else {}
                journal.state.published = old | {_digest(self._draft): lines}
                journal.save_state()
                self._draft.replace(self._target)
            finally:
                self._draft.unlink(missing_ok=True)
            sync_path(self._target.parent)
        self._provisional = True  # the lines have served

    def clear(self) -> None:
        super().clear()
        self._target.unlink(missing_ok=True)
        sync_path(self._target.parent)


def _digest(path: Path) -> str:
    if not path.exists() or not path.stat().st_size:
        return ""
    with path.open("rb") as file:
        return file_digest(file, "sha256").hexdigest()


def sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Recorder:
    """Takes finished rows to the journal and on to the output, in batches and off the loop."""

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
