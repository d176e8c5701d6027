"""slotwise batch, on OpenAI batch lines."""

from collections.abc import Iterator
from dataclasses import fields
from functools import partial
from itertools import chain, islice
from pathlib import Path

import typer

from slotwise.cli.flags import Generation, bad_flag
from slotwise.client import Model
from slotwise.jobs.batch_lines import Json, Line, is_batch_line
from slotwise.jobs.lines_task import LinesTask
from slotwise.jobs.rows import Row
from slotwise.jobs.task import Answerer
from slotwise.models.installed import as_installed

_MAX_BROKEN_AT_START = 100
_MEANINGLESS = {"prompt", "prompt_file", "n", "output_column", "dry_run"} | {
    field.name for field in fields(Generation) if field.name != "seed"
}


def sniff(rows: Iterator[Row]) -> tuple[bool, Iterator[Row]]:
    """Whether the first whole row is a batch line, and all the rows: a pipe is read only once."""
    seen = []
    for row in islice(rows, _MAX_BROKEN_AT_START):
        seen.append(row)
        if not row.broken:
            break
    return any(map(is_batch_line, seen)), chain(seen, rows)


def refuse_flags(context: typer.Context) -> None:
    for flag in context.command.params:
        origin = context.get_parameter_source(flag.name or "")
        if flag.name in _MEANINGLESS and origin and origin.name != "DEFAULT":
            cause = "it does not apply to OpenAI batch lines, which each hold a whole request"
            raise bad_flag("/".join(flag.opts + flag.secondary_opts), cause)


def answerer(task: LinesTask, name: str, path: Path, running: Model) -> Answerer:
    from slotwise.api.openai.endpoints import answer

    model = as_installed(name, path)

    async def send(line: Line, seed: int) -> tuple[int, Json]:
        return await answer(line.url, bytes(line.body), running.supervisor, model, seed=seed)

    return partial(task.answer, send)
