"""From the cells of a CSV file or a sheet to rows. Every value stays text, so 007 stays 007."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

import msgspec

from slotwise.data.rows import Row, data_error, excerpt

SAMPLE_RECORDS = 100


class TableRecord(NamedTuple):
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
        """A name counts for less in another letter case."""
        names = set(self.names)
        folded = {name.casefold() for name in names}
        return sum((name in names) + (name.casefold() in folded) for name in wanted)


def find_header(sample: Sequence[TableRecord], wanted: Collection[str]) -> int:
    """What stands above it is a title. With no wanted name to go by, it is the first full row."""
    half = max(record.filled for record in sample) / 2
    ranks = [(record.wanted_in(wanted), record.filled > half) for record in sample]
    return ranks.index(max(ranks))


def table_rows(
    name: str,
    sample: Sequence[TableRecord],
    rest: Iterable[TableRecord],
    wanted: Collection[str],
    grid: bool = False,
) -> Iterator[Row]:
    """No record is blank. In a `grid`, a cell beyond the header is no sign of a ragged row."""
    if not sample:
        return
    at = find_header(sample, wanted)
    header, body = sample[at], sample[at + 1 :]
    names = _names(name, header, body, wanted)
    _check_titles(name, sample[:at], header, body, wanted)
    position = 0
    for records in (body, rest):
        for record in records:
            if len(names) == 1 or record.names != header.names:  # joined files repeat the header
                position += 1
                beyond = [""] * (len(record.cells) - len(names)) if grid else []
                yield _row(position, record, names + beyond)


def _check_titles(
    name: str,
    titles: Sequence[TableRecord],
    header: TableRecord,
    body: Sequence[TableRecord],
    wanted: Collection[str],
) -> None:
    """Refuses to skip what may be the real header, and the rows under it."""
    one_column = all(record.filled == 1 for record in (header, *body))
    folded = {each.casefold() for each in wanted}
    for title in titles:
        names_one = any(each.casefold() in folded for each in title.names)
        if title.filled > 1:
            prose = _spaced(title) and not _spaced(header)  # as in: Questions, May 2024
            doubt = names_one or (title.filled >= header.filled and not prose)
        else:
            doubt = one_column and (names_one or len(titles) > 1)
        if doubt:
            raise data_error(
                f"{name}: the header is ambiguous. {header.where.capitalize()} names the wanted "
                f"columns ({excerpt('|'.join(header.names))}), but {title.where} could be the "
                f"header too ({excerpt('|'.join(title.names))}). If it is, use its names; "
                "if not, delete what stands above the header"
            )


def _spaced(record: TableRecord) -> bool:
    return all(cell.startswith(" ") for cell in record.cells[1:] if cell)


def _names(
    name: str, header: TableRecord, body: Sequence[TableRecord], wanted: Collection[str]
) -> list[str]:
    """A column with neither a name nor a value is no column, and its name stays empty."""
    if not all(_is_text(cell) for cell in header.cells):
        raise data_error(f"{name} is not UTF-8 text (UTF-16, Latin-1 or binary?); save it as UTF-8")
    if header.broken:
        raise data_error(f"{name}: the header, {header.where}, {header.broken}")
    used = {at for record in body for at, cell in enumerate(record.cells) if cell.strip()}
    used |= {at for at in range(len(header.cells)) if f"column_{at + 1}" in wanted}
    names = [
        given or (f"column_{at + 1}" if at in used else "") for at, given in enumerate(header.names)
    ]
    for given, count in Counter(filter(None, names)).items():
        if count > 1:
            raise data_error(
                f"{name}: the header, {header.where}, has {count} columns named {given!r}"
            )
    return names


def _row(position: int, record: TableRecord, names: list[str]) -> Row:
    cells, cause = record.cells, record.broken
    pairs = list(zip_longest(names, cells))
    for at, (name, cell) in enumerate(pairs):
        # The column's first value may come after the sample.
        if name == "" and cell and cell.strip() and f"column_{at + 1}" not in names:
            pairs[at] = f"column_{at + 1}", cell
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
