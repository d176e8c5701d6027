"""Where a job's rows come from: files, or memory."""

from collections.abc import Callable, Collection, Generator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from slotwise.data.formats import read_rows
from slotwise.data.rows import Row
from slotwise.data.shards import local_files, name_of


@dataclass(frozen=True)
class Source:
    name: str  # for messages
    read: Callable[[Collection[str]], Generator[Row, None, None]]  # takes the wanted columns
    path: Path | None = None  # None for rows in memory

    def clashes(self, log: Path, output: Path) -> bool:
        """Whether the log would be written into the input or the output."""
        files = local_files(self.path) if self.path else []
        return log.resolve() in map(Path.resolve, [output, *files])


def as_source(given: Source | Path) -> Source:
    if isinstance(given, Source):
        return given
    return Source(name_of(given), partial(read_rows, given), given)
