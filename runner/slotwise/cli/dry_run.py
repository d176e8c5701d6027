"""slotwise batch --dry-run"""

from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

from slotwise.cli import status
from slotwise.cli.progress import Reading, by_cause, counted, repeating
from slotwise.cli.pull import fetch
from slotwise.cli.stdout import escape_output
from slotwise.client.host import Host
from slotwise.jobs.agenda import Agenda
from slotwise.jobs.formats import name_of
from slotwise.jobs.recipe_task import RecipeTask
from slotwise.jobs.rows import Row
from slotwise.jobs.survey import survey
from slotwise.jobs.trial import Trial, try_out
from slotwise.settings import Settings
from slotwise_protocol.request import Options


def show_trial(
    model: str,
    source: Path,
    reading: Reading,
    rows: Iterable[Row],
    task: RecipeTask,
    limit: int | None,
    settings: Settings,
) -> int:
    """Returns the exit status."""
    with closing(Agenda()) as agenda:
        total = survey(name_of(source), rows, task, agenda, limit).rows
        reading.close()
        with closing(Host(fetch(model), settings, use_uvloop=True)) as host:
            trial = Trial(host.model.info.window)
            with repeating(lambda: f"Counting tokens: {trial.rows:,}/{total:,} rows"):
                host.call(lambda: try_out(trial, task, agenda, host.model, settings.max_queue))
    escape_output()
    for position, (count, text) in trial.prompts.items():
        print(f"--- row {position}: {count:,} tokens ---\n{text}")
    print(f"--- {counted(total)}, window {trial.window:,} ---")
    if trial.lengths:
        _show_lengths(trial, task.recipe.options)
    for position, note in trial.notes.items():
        print(f"row {position}: {note}")
    print(f"{by_cause(trial.failures, 'would fail').capitalize()}. Nothing was written.")
    return status.ROWS_FAILED if trial.failures else 0


def _show_lengths(trial: Trial, options: Options) -> None:
    lengths, window = trial.lengths, trial.window
    tokens = sum(length * rows for length, rows in lengths.items())
    print(
        f"{tokens:,} prompt tokens: {min(lengths):,} to {max(lengths):,} a row, "
        f"{tokens / lengths.total():,.0f} on average."
    )
    room = 0 if options.shift else options.max_tokens or 0
    if tight := sum(rows for length, rows in lengths.items() if window - room < length < window):
        print(f"With less room than --max-tokens: {counted(tight)}.")
    if over := sum(rows for length, rows in lengths.items() if length >= window):
        way_out = "--truncate cuts them" if options.truncate else "use a larger --ctx or --truncate"
        print(f"Over the window: {counted(over)}; {way_out}.")
