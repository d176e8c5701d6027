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

_CHOICES_A_RUNNER = 8192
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
        int, flag("--retries", "N", "New attempts for a row that fails, or failed earlier.", min=0)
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
    from slotwise.cli import batch_lines
    from slotwise.cli.progress import Report
    from slotwise.cli.pull import fetch
    from slotwise.cli.session import loaded
    from slotwise.jobs.answers import Answers
    from slotwise.jobs.batch_lines import Ids
    from slotwise.jobs.fingerprint import fingerprint
    from slotwise.jobs.formats import read_rows
    from slotwise.jobs.job import Job
    from slotwise.jobs.lines_task import LinesTask
    from slotwise.jobs.recipe import Recipe
    from slotwise.jobs.recipe_task import RecipeTask
    from slotwise.jobs.rows import refusal
    from slotwise.supervisor.local import staff_locally
    from slotwise.supervisor.supervisor import Staff

    settings = loading.settings(replicas=1 if dry_run else replicas, max_queue=_MAX_CHOICES)
    recipe = Recipe(
        prompt=text_of("--prompt", rows.prompt, rows.prompt_file),
        system=generation.system,
        raw=generation.raw,
        think=generation.think,
        output_column=rows.output_column,
        options=generation.options(n=rows.n),
    )
    task: RecipeTask | LinesTask = RecipeTask(recipe)
    reader = context.with_resource(closing(read_rows(source, task.wanted_columns)))
    if output is None and not dry_run:
        raise bad_flag("--output", "give the file to write, as in -o answers.jsonl")
    are_lines, found = batch_lines.sniff(reader)
    if are_lines:
        batch_lines.refuse_flags(context)
        task, found = LinesTask(generation.seed), Ids().checked(found)
    if dry_run and isinstance(task, RecipeTask):
        from slotwise.cli.dry_run import show_trial

        raise typer.Exit(show_trial(model, source, found, task, rows.limit, settings))
    assert output
    if log and log.resolve() in (source.resolve(), output.resolve()):
        raise bad_flag("--log", "it needs a file of its own")
    staff: Staff = staff_locally
    if ray is not None:
        from slotwise.jobs.cluster.connection import connected

        context.with_resource(connected(ray))
        from slotwise.jobs.cluster.staff import staff_cluster

        staff = partial(staff_cluster, model)
    model_path = cache(lambda: fetch(model))

    def identify() -> str:
        if output.exists() and output.samefile(model_path()):
            raise refusal(f"the output {output} is the model")
        return fingerprint(model_path())

    job = Job(
        source,
        output,
        task,
        identify,
        limit=rows.limit,
        retries=rows.retries,
        overwrite=overwrite,
        rows=found,
    )
    seed = task.seed if isinstance(task, LinesTask) else task.recipe.options.seed
    with closing(job), Report(job, seed, log) as report:
        if job.tally.done < job.tally.total:
            with loaded(model_path(), settings, staff) as (portal, running):
                if isinstance(task, LinesTask):
                    answers = batch_lines.answerer(task, model, model_path(), running)
                else:
                    answers = checked = Answers.of(task, running)
                    portal.call(checked.check)
                work = portal.start_task_soon(
                    job.run, answers, _CHOICES_A_RUNNER, lambda: running.replicas
                )
                report.follow(work, running)
        job.finish()
        report.summary()
    if job.tally.failures:
        raise typer.Exit(status.ROWS_FAILED)
