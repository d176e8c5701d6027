"""One pass over the input before any model loads."""

from collections.abc import Iterable
from dataclasses import dataclass

from slotwise.jobs.journal import Journal
from slotwise.jobs.prompts import Prompter
from slotwise.jobs.rows import Row, RowError, refusal


@dataclass
class Survey:
    rows: int = 0
    broken: int = 0
    first_broken: str | None = None
    change: str | None = None  # how the input differs from the one that the journal knows


def survey(
    name: str, rows: Iterable[Row], limit: int | None, prompter: Prompter, journal: Journal | None
) -> Survey:
    """Refuses an input of which no row can run."""
    found = Survey()
    last = journal.last_position() if journal else 0
    fits, misfit, position = False, None, 0
    for row in rows:
        position = row.position
        if journal and position <= last and journal.digest(position) not in (None, row.digest):
            found.change = f"row {position} of {name} has changed"
            return found
        if limit is not None and position > limit:
            if position >= last:
                break
            continue
        found.rows = position
        if row.broken:
            found.broken += 1
            found.first_broken = found.first_broken or f"row {position}: {row.broken}"
        elif not fits:
            try:
                prompter(row)
                fits = True
            except RowError as error:
                misfit = misfit or f"row {position}: {error}"
    if not found.rows:
        raise refusal(f"{name} has no rows")
    if not fits and misfit:
        raise refusal(f"no row of {name} gives a prompt; {misfit}")
    if not fits:
        raise refusal(f"{name} is not JSONL; {found.first_broken}")
    if position < last:
        found.change = f"{name} now ends at row {position}, and row {last} is finished"
    return found
