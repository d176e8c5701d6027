"""The one pass over the input, before any model loads: what has changed, and what is left."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from slotwise.data.rows import Row
from slotwise.data.table import SkippedLines
from slotwise.jobs.agenda import Agenda
from slotwise.jobs.errors import RowError, job_error
from slotwise.jobs.journal import Journal, JournalEntry
from slotwise.jobs.task import Attempt, RowCost, Task, TextTask


@dataclass
class Survey:
    rows: int = 0
    done: int = 0
    failures: Counter[str] = field(default_factory=Counter)  # among those done
    cut: int = 0  # answers, among those done, that met a length limit
    loops: int = 0  # and those that were ended for repeating
    again: int = 0  # failed or cut off earlier, and run again
    unfit: int = 0  # left to run, and bound to fail
    first_unfit: str | None = None
    change: str | None = None  # how the input differs from the one that the journal knows
    # By column, the first value that its JSON only stands in for.
    unheld: dict[str, str] = field(default_factory=dict)
    skipped: SkippedLines = field(default_factory=SkippedLines)


def survey(
    name: str,
    rows: Iterable[Row],
    task: Task,
    agenda: Agenda,
    limit: int | None = None,
    journal: Journal | None = None,
    retry_before_round: int = 0,
) -> Survey:
    """Fills the agenda. Refuses an input of which no row can run."""
    found = Survey()
    last = journal.last_position() if journal else 0
    position, text_task = 0, task if isinstance(task, TextTask) else None

    def is_redone(entry: JournalEntry) -> bool:
        if not (entry.lines or entry.cause):
            return False
        if text_task and text_task.has_more_room(entry.lines):
            return True
        may_retry = entry.round < retry_before_round
        return may_retry and (entry.cause is not None or task.can_improve(entry.lines))

    for row in rows:
        position = row.position
        entry = journal.entry(position) if journal and position <= last else None
        # A failed row may be mended by no more than a change of type.
        if entry and not row.matches(entry.digest, exactly=entry.cause is not None):
            if entry.cause is None:
                found.change = f"row {position} of {name} has changed"
                return found
            entry = None  # someone has mended the row
            found.again += limit is None or position <= limit
        if limit is not None and position > limit:
            if position >= last:
                break
            continue
        found.rows = position
        for column, what in row.unheld.items() if row.unheld else ():
            found.unheld.setdefault(column, f"{what} in row {position}")
        if row.skipped:
            found.skipped.add(row.skipped)
        if entry is None:
            cost = _cost(task, row)
            if isinstance(cost, RowError):
                found.unfit += 1
                found.first_unfit = found.first_unfit or f"row {position}: {cost}"
                cost = RowCost(size_bytes=len(row.source))
            agenda.add(Attempt(row), cost)
        elif is_redone(entry) and isinstance(cost := _cost(task, row), RowCost):
            found.again += 1
            agenda.add(Attempt(row, entry.attempt + 1, entry.lines), cost)
        else:
            found.done += 1
            if entry.lines:
                found.cut += task.count_cut(entry.lines)
                found.loops += text_task.count_loops(entry.lines) if text_task else 0
            if entry.cause:
                found.failures[entry.cause] += 1
    if not found.rows:
        raise job_error(f"{name} has no rows")
    if found.unfit == found.rows:
        raise job_error(f"no row of {name} can run; {found.first_unfit}")
    if position < last:
        found.change = f"{name} now ends at row {position}, and row {last} is finished"
    agenda.sort()
    return found


def _cost(task: Task, row: Row) -> RowCost | RowError:
    try:
        return task.cost(row)
    except RowError as error:
        return error
