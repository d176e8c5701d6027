"""The output file. As JSONL it is a prefix of the journal's lines, which is all its state."""

import fcntl
import os
import shutil
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from hashlib import file_digest
from itertools import islice
from pathlib import Path

import anyio

from slotwise.data.formats import writer_for
from slotwise.data.rows import counted
from slotwise.data.shapes import Shape
from slotwise.data.shards import STDIN, local_files, would_match
from slotwise.jobs.errors import job_error, occupied
from slotwise.jobs.journal import Journal
from slotwise.jobs.spelling import spelled
from slotwise.jobs.task import Attempt, Result
from slotwise_protocol.errors import SlotwiseError

SAVE_EVERY_S = 0.2
MAX_UNSAVED = 1024
_NOT_WRITTEN = {".xls", ".xlsm", ".xlsb", ".ods", ".gz", ".zst"}


class Output:
    """Holds the file's lock. Until `clear` or `extend`, opening and closing leave no trace."""

    def __init__(self, path: Path, lines_path: Path | None = None) -> None:
        self.path = path
        self.lines_path = lines_path or path
        self._target = Path(os.path.realpath(path))
        self.journal_path = Path(f"{self._target}.journal")
        self._provisional = not self.lines_path.exists()
        # What is in the file. An input row gives a line for each of its answers.
        self._rows = self._line_count = self._offset = 0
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

    @property
    def waiting_path(self) -> Path | None:
        """Where finished rows can be read until the job is complete, if not in the output."""
        return None if self.lines_path == self.path else self.lines_path

    @property
    def input_rows(self) -> int:
        """How many it was made from. After a run with a higher limit, more than this run has."""
        return self._rows

    def check_room(self, rows: int) -> None:
        """Refuses more rows than the format holds."""

    def check_unused(self) -> None:
        """For an output that has no journal."""
        for path in self.files:
            if path.exists() and path.stat().st_size:
                raise occupied(f"{path} exists and is not this job's")

    def follows(self, journal: Journal) -> bool:
        """Whether the file holds only the journal's rows. `extend` starts at the first torn one."""
        offset, size = 0, os.fstat(self._descriptor).st_size
        for lines in journal.lines_after(0):
            if offset >= size:
                break
            found = os.pread(self._descriptor, len(lines), offset)
            if found == lines and offset == self._offset:
                self._rows += 1
                self._line_count += lines.count(b"\n")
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
            self._line_count += lines.count(b"\n")
            self._offset += written

    def settle(self, journal: Journal) -> None:
        """Brings in the rows that were replaced, and puts the file on the disk."""
        if position := journal.first_replaced():
            # The old lines must be off the disk before the journal forgets them.
            if position <= self._rows:
                self._rows, self._offset = position - 1, journal.bytes_before(position)
                before = islice(journal.lines_after(0), self._rows)
                self._line_count = sum(lines.count(b"\n") for lines in before)
            self._cut()
            journal.replace()
        self.extend(journal)
        os.fsync(self._descriptor)

    def publish(self, journal: Journal) -> None:
        """Called once every row is in. Lines need nothing more."""

    def state(self) -> str:
        """How far `publish` has come, for another thread to show."""
        return f"Writing {self.path}"

    def summary(self) -> str:
        """What the published file holds."""
        held = f"{counted(self._line_count)} in {self.path}"
        if self._line_count == self._rows:
            return held
        return f"{held}, from {counted(self._rows, 'input row')}"

    def is_published_by(self, journal: Journal) -> bool:
        """Whether the file is as `replace` left it, or holds nothing to lose."""
        return digest_of(self.path) in ("", *journal.state.published)

    def made_from(self, journal: Journal) -> str | None:
        """The origin that `replace` was given for the present file."""
        return journal.state.published.get(digest_of(self.path))

    def replace(self, journal: Journal, draft: Path, origin: str) -> None:
        """Puts a whole file in place, at once."""
        sync_path(draft)
        # Whichever of the two files a crash leaves, the journal knows it.
        present, published = digest_of(self.path), journal.state.published
        old = {present: published[present]} if present in published else {}
        journal.state.published = old | {digest_of(draft): origin}
        journal.save_state()
        with suppress(FileNotFoundError):
            shutil.copymode(self._target, draft)
        draft.replace(self._target)
        self._provisional = self.lines_path != self.path
        sync_path(self._target.parent)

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


class ConvertedOutput(Output):
    """A format that cannot grow. The rows gather as JSONL beside it, and are converted at the end.

    A table cannot either, as a late row may bring a new column.
    """

    def __init__(self, path: Path, types: Mapping[str, Shape] = {}) -> None:
        """`types` are those of the columns that the job adds, where their values do not tell."""
        target = os.path.realpath(path)
        super().__init__(path, Path(f"{target}.jsonl"))
        self._types, self._draft = types, Path(f"{target}.part")

    @property
    def files(self) -> list[Path]:
        return [self.path, self.lines_path, self._draft]

    def check_room(self, rows: int) -> None:
        if self.path.suffix.lower() == ".xlsx":
            from slotwise.data.xlsx import check_rows

            check_rows(rows)

    def follows(self, journal: Journal) -> bool:
        return super().follows(journal) and self.is_published_by(journal)

    def publish(self, journal: Journal) -> None:
        if self.made_from(journal) != (origin := self._origin(journal)):
            try:
                self._write_draft(journal)
                self.replace(journal, self._draft, origin)
            finally:
                self._draft.unlink(missing_ok=True)
        self._provisional = True  # the lines have served

    def clear(self) -> None:
        super().clear()
        self._target.unlink(missing_ok=True)
        sync_path(self._target.parent)

    def _origin(self, journal: Journal) -> str:
        """A digest of all that decides the file."""
        return digest_of(self.lines_path)

    def _write_draft(self, journal: Journal) -> None:
        if not (write := writer_for(self.path)):
            shutil.copyfile(self.lines_path, self._draft)
            return
        try:
            write(self.lines_path, self._draft, self._types)
        except (OSError, SlotwiseError) as error:
            raise OSError(
                f"cannot write {self.path}: {error}. The rows are safe in {self.lines_path}, "
                "which `slotwise select` can convert"
            ) from None


@contextmanager
def open_output(
    source: Path | None, target: Path, kind: Callable[[Path], Output] | None = None
) -> Iterator[Output]:
    """Refuses a target that cannot be written, or only at the cost of the `source` file."""
    if target == Path("-") or (target.exists() and not target.is_file()):
        raise job_error(f"the output must be a regular file, and {target} is not")
    if target.parts[0] == "hf:":
        raise job_error("the output must be a file on this machine; `hf upload` can publish it")
    if (suffix := target.suffix.lower()) in _NOT_WRITTEN:
        raise job_error(f"the output is JSONL, CSV, TSV, xlsx or Parquet, not {suffix}")
    elsewhere = f"choose another {spelled('-o')}"
    if source and would_match(source, target):
        raise job_error(f"{source} would take in the output {target} too; {elsewhere}")
    read = [path.stat() for path in local_files(source)] if source else []
    read += [os.fstat(0)] if source == STDIN else []
    kind = kind or (ConvertedOutput if writer_for(target) else Output)
    with closing(kind(target)) as output:
        for path in (*output.files, output.journal_path):
            if path.exists() and any(os.path.samestat(path.stat(), each) for each in read):
                raise job_error(f"writing {path} would destroy the input; {elsewhere}")
        if not os.access(output.journal_path.parent, os.W_OK):
            raise job_error(f"cannot write the journal {output.journal_path}: permission denied")
        yield output


def digest_of(path: Path) -> str:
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
