"""Where rows come from: files, or memory."""

from collections.abc import Callable, Collection, Generator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from slotwise.data.formats import is_parquet, read_rows
from slotwise.data.rows import Row
from slotwise.data.shards import local_files, name_of, shards

if TYPE_CHECKING:
    from slotwise.data.typed import TypedColumns


@dataclass(frozen=True)
class Source:
    """Every row can be read as JSON. Columns that have types of their own are there twice."""

    name: str  # for messages
    read: Callable[[Collection[str]], Generator[Row, None, None]]  # takes the wanted columns
    path: Path | None = None  # None for rows in memory
    # Takes a folder for scratch, and how many rows are needed, if not all.
    typed: "Callable[[Path, int | None], TypedColumns | None]" = lambda folder, rows: None

    def clashes(self, log: Path, output: Path) -> bool:
        """Whether the log would be written into the input or the output."""
        files = local_files(self.path) if self.path else []
        return log.resolve() in map(Path.resolve, [output, *files])


def as_source(given: Source | Path) -> Source:
    if isinstance(given, Source):
        return given
    return Source(name_of(given), partial(read_rows, given), given, partial(_typed, given))


def _typed(source: Path, folder: Path, rows: int | None) -> "TypedColumns | None":
    """Shards in several formats have only their JSON in common."""
    found = list(shards(source))
    if not found or not all(is_parquet(Path(shard.name)) for shard in found):
        return None
    from slotwise.data.typed import TypedColumns

    return TypedColumns((shard.fetch() for shard in found), rows)
