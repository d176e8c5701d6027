"""slotwise batch"""

from contextlib import closing
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Annotated

import typer

from slotwise.cli import status
from slotwise.cli.flags import (
    Generation,
    Loading,
    ModelName,
    Replicas,
    bad_flag,
    flag,
    text_of,
    with_groups,
)

# The job bounds what it sends, so the queue need not.
_MAX_CHOICES = 1_000_000


@dataclass
class Rows:
    prompt: Annotated[
        str | None, flag("--prompt", "TEMPLATE", "Build prompts from columns: '{{question}}'.")
    ] = None
    prompt_file: Annotated[
        Path | None, flag("--prompt-file", "FILE", "Read the template from a file.")
    ] = None
    n: Annotated[int, flag("-n", "N", "Answers for each row.")] = 1
    output_column: Annotated[str, flag("--output-column", "NAME", "The column for the answer.")] = (
        "response"
    )
    limit: Annotated[int | None, flag("--limit", "N", "Run only the first N rows.", min=1)] = None
    retries: Annotated[
        int, flag("--retries", "N", "New attempts for rows that failed, or were cut off.", min=0)
    ] = 0


@with_groups
def batch(
    *,
    context: typer.Context,
    model: ModelName,
    source: Annotated[
        Path,
        typer.Argument(
            metavar="INPUT", help="JSONL, JSON, CSV, TSV, xlsx or Parquet; - for standard input."
        ),
    ],
    output: Annotated[
        Path | None, flag("--output -o", "FILE", "The JSONL or .parquet file to write.")
    ] = None,
    rows: Rows,
    dry_run: Annotated[
        bool, flag("--dry-run", None, "Show prompts, token counts and bad rows; write nothing.")
    ] = False,
    overwrite: Annotated[
        bool, flag("--overwrite", None, "Discard the output and start again.")
    ] = False,
    log: Annotated[Path | None, flag("--log", "FILE", "Append progress to this file too.")] = None,
    generation: Generation,
    ray: Annotated[
        str | None, flag("--ray", "ADDRESS", "Run on this Ray cluster: HOST:PORT, or auto.")
    ] = None,
    replicas: Replicas = None,
    loading: Loading,
) -> None:
    """Answer every row of a file. The same command resumes a job that was stopped."""
    from slotwise.cli.batch_job import answer_rows, identify, open_input, provisioner_for
    from slotwise.cli.dry_run import show_trial
    from slotwise.cli.progress import Reading, Report
    from slotwise.cli.pull import fetch
    from slotwise.jobs.job import Job
    from slotwise.jobs.recipe import Recipe
    from slotwise.jobs.recipe_task import RecipeTask

    settings = loading.settings(replicas=1 if dry_run else replicas, max_queue=_MAX_CHOICES)
    recipe = Recipe(
        prompt=text_of("--prompt", rows.prompt, rows.prompt_file),
        system=generation.system,
        raw=generation.raw,
        think=generation.think,
        output_column=rows.output_column,
        options=generation.options(n=rows.n),
    )
    if output is None and not dry_run:
        raise bad_flag("--output", "give the file to write, as in -o answers.jsonl")
    reading = context.with_resource(closing(Reading(source)))
    task, found = open_input(context, source, recipe, reading)
    if dry_run and isinstance(task, RecipeTask):
        raise typer.Exit(show_trial(model, source, reading, found, task, rows.limit, settings))
    assert output
    if log and log.resolve() in (source.resolve(), output.resolve()):
        raise bad_flag("--log", "it needs a file of its own")
    provisioner = provisioner_for(context, model, ray)
    model_path = cache(lambda: fetch(model))
    job = Job(
        source,
        output,
        task,
        partial(identify, reading, model_path, output),
        limit=rows.limit,
        retries=rows.retries,
        overwrite=overwrite,
        rows=found,
    )
    with closing(job), Report(job, task.seed, log) as report:
        if job.tally.done < job.tally.total:
            answer_rows(job, task, model, model_path(), settings, provisioner, report)
        job.finish()
        report.summary()
    if job.tally.failures:
        raise typer.Exit(status.ROWS_FAILED)
