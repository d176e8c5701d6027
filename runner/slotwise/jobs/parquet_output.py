"""Parquet cannot grow, so the rows gather as JSONL beside it and are converted when all are in."""

import os
from hashlib import file_digest
from pathlib import Path

from slotwise.jobs.journal import Journal
from slotwise.jobs.output import Output


class ParquetOutput(Output):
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
                _sync(self._draft)
                # Whichever of the two files a crash leaves, the journal knows it.
                old = {present: held} if held else {}
                journal.state.published = old | {_digest(self._draft): lines}
                journal.save_state()
                self._draft.replace(self._target)
            finally:
                self._draft.unlink(missing_ok=True)
            _sync(self._target.parent)
        self._provisional = True  # the lines have served

    def clear(self) -> None:
        super().clear()
        self._target.unlink(missing_ok=True)
        _sync(self._target.parent)


def _digest(path: Path) -> str:
    if not path.exists() or not path.stat().st_size:
        return ""
    with path.open("rb") as file:
        return file_digest(file, "sha256").hexdigest()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
