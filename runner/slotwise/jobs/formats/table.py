"""From the cells of a CSV file or a sheet to rows. Every value stays text, so 007 stays 007."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

import msgspec

from slotwise.jobs.rows import Row, excerpt, refusal

SAMPLE_RECORDS = 100


class Record(NamedTuple):
    where: str
    cells: Sequence[str]
    broken: str | None = None

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    @property
    def names(self) -> list[str]:
        return [cell.lstrip("\ufeff").strip() for cell in self.cells]

    def wanted_in(self, wanted: Collection[str]) -> int:
        return sum(name in wanted for name in set(self.names))


def find_header(sample: Sequence[Record], wanted: Collection[str]) -> int:
    """What stands above it is a title. With no wanted name to go by, it is the first full row."""
    half = max(record.filled for record in sample) / 2
    ranks = [(record.wanted_in(wanted), record.filled > half) for record in sample]
    return ranks.index(max(ranks))


def table_rows(
    name: str, sample: Sequence[Record], rest: Iterable[Record], wanted: Collection[str]
) -> Iterator[Row]:
    """No record is blank."""
    if not sample:
        return
    at = find_header(sample, wanted)
    header, body = sample[at], sample[at + 1 :]
    names = _names(name, header, body)
    position = 0
    for records in (body, rest):
        for record in records:
            if len(names) == 1 or record.names != header.names:  # joined files repeat the header
                position += 1
                yield _row(position, record, names)


def _names(name: str, header: Record, body: Sequence[Record]) -> list[str]:
    """A column with neither a name nor a value is no column, and its name stays empty."""
    if not all(_is_text(cell) for cell in header.cells):
        raise refusal(f"{name} is not UTF-8 text (UTF-16, Latin-1 or binary?); save it as UTF-8")
    used = {at for record in body for at, cell in enumerate(record.cells) if cell.strip()}
    names = [
        given or (f"column_{at + 1}" if at in used else "") for at, given in enumerate(header.names)
    ]
    for given, count in Counter(filter(None, names)).items():
        if count > 1:
            raise refusal(
                f"{name}: the header, {header.where}, has {count} columns named {given!r}"
            )
    return names


def _row(position: int, record: Record, names: list[str]) -> Row:
    cells, cause = record.cells, record.broken
    pairs = list(zip_longest(names, cells))
    if not cause and any(cell is None if name else cell and cell.strip() for name, cell in pairs):
        cause = (
            f"has {len(cells)} cell{'s' * (len(cells) > 1)} where the header has {len(names)}: "
            f"{excerpt('|'.join(cells))}"
            if len(cells) != len(names)
            else "has a value in a column with no name"
        )
    if not cause:
        try:
            return Row(position, msgspec.json.encode({name: cell for name, cell in pairs if name}))
        except UnicodeError:
            cause = "is not UTF-8 text (Latin-1?); save the file as UTF-8"
    return Row(position, ascii(list(cells)).encode(), f"{record.where} {cause}")


def _is_text(cell: str) -> bool:
    return not any(char == "\0" or "\udc80" <= char <= "\udcff" for char in cell)
