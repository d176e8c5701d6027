"""What a job that an earlier release began needs in order to resume."""

from pathlib import Path

from slotwise.jobs.journal import Journal
from slotwise.jobs.output import Output

READING = 2


def remove_waiting_rows(output: Output, journal: Journal) -> None:
    """They were kept in OUTPUT.jsonl. It goes only if it holds nothing but the journal's rows."""
    state, path = journal.state, output.journal_path.with_suffix(".jsonl")
    was_stopped = state.reading < READING and state.round_retries is not None
    if was_stopped and output.waiting_path and path.is_file() and _begins(journal, path):
        path.unlink()


def _begins(journal: Journal, path: Path) -> bool:
    with path.open("rb") as file:
        agrees = all(lines.startswith(file.read(len(lines))) for lines in journal.lines_after(0))
        return agrees and not file.read(1)
