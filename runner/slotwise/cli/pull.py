"""`slotwise pull` and `list`, and the progress display of every command that may download."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Annotated

import typer

from slotwise.cli.console import print_table
from slotwise.models.progress import Progress, progress_lines
from slotwise.settings import Settings


def pull(
    model: Annotated[
        str, typer.Argument(help="A Hugging Face repo, as org/repo or org/repo:quant.")
    ],
) -> None:
    """Download a model, or update it, and print the path of its GGUF file."""
    print(fetch(model, refresh=True))


def fetch(model: str, refresh: bool = False) -> Path:
    """Resolves a model, showing any download or conversion on stderr."""
    from slotwise.models.resolve import resolve

    with _display() as progress:
        return resolve(model, progress, refresh=refresh)


def fetch_model(model: str, settings: Settings) -> tuple[Path, Settings]:
    """As `fetch`, for a model to load. Load it with the settings that come back."""
    from slotwise.models.resolve import resolve_model

    with _display() as progress:
        return resolve_model(model, settings, progress)


def _display() -> AbstractContextManager[Progress]:
    return _bar() if sys.stderr.isatty() else nullcontext(progress_lines())


@contextmanager
def _bar() -> Iterator[Progress]:
    from rich import progress as bars
    from rich.console import Console
    from rich.table import Column

    display = bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.DownloadColumn(table_column=Column(no_wrap=True)),
        bars.TimeRemainingColumn(table_column=Column(no_wrap=True)),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )

    def show(what: str, done_bytes: int, total_bytes: int) -> None:
        if not display.tasks or display.tasks[0].description != what:
            for task in display.task_ids:
                display.remove_task(task)
            display.add_task(what, total=None)
            display.start()
        display.update(display.task_ids[0], completed=done_bytes, total=total_bytes or None)

    try:
        yield show
    finally:
        if display.live.is_started:
            display.stop()


def list_models() -> None:
    """List the models on this machine: those pulled, and those in Ollama's store."""
    from rich.filesize import decimal

    from slotwise.models.installed import installed

    rows = (
        (m.name, m.source, decimal(m.size_bytes), f"{m.modified.astimezone():%Y-%m-%d %H:%M}")
        for m in installed()
    )
    print_table(("NAME", "SOURCE", "SIZE", "MODIFIED"), rows)
