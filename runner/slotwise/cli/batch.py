"""slotwise batch"""

from contextlib import closing
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated

import typer

from slotwise.cli import status
from slotwise.cli.flags import Generation, Loading, ModelName, bad_flag, flag, text_of, with_groups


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
    loading: Loading,
) -> None:
    """Answer every row of a file. The same command resumes a job that was stopped."""
    from slotwise.cli.progress import Report
    from slotwise.cli.pull import fetch
    from slotwise.cli.session import loaded
    from slotwise.jobs.answers import Answers
    from slotwise.jobs.fingerprint import fingerprint
    from slotwise.jobs.job import Job
    from slotwise.jobs.recipe import Recipe
    from slotwise.jobs.recipe_task import RecipeTask
    from slotwise.jobs.rows import refusal

    settings = loading.settings()
    recipe = Recipe(
        prompt=text_of("--prompt", rows.prompt, rows.prompt_file),
        system=generation.system,
        raw=generation.raw,
        think=generation.think,
        output_column=rows.output_column,
        options=generation.options(n=rows.n),
    )
    task = RecipeTask(recipe)
    if dry_run:
        from slotwise.cli.dry_run import show_trial

        raise typer.Exit(show_trial(model, source, task, rows.limit, settings))
    if output is None:
        raise bad_flag("--output", "give the file to write, as in -o answers.jsonl")
    if log and log.resolve() in (source.resolve(), output.resolve()):
        raise bad_flag("--log", "it needs a file of its own")
    model_path = cache(lambda: fetch(model))

    def identify() -> str:
        if output.exists() and output.samefile(model_path()):
            raise refusal(f"the output {output} is the model")
        return fingerprint(model_path())

    job = Job(
        source, output, task, identify, limit=rows.limit, retries=rows.retries, overwrite=overwrite
    )
    with closing(job), Report(job, task.recipe.options.seed, log) as report:
        if job.tally.done < job.tally.total:
            with loaded(model_path(), settings) as (portal, running):
                answers = Answers.of(task, running)
                portal.call(answers.check)
                report.follow(portal.start_task_soon(job.run, answers, settings.max_queue), running)
        job.finish()
        report.summary()
    if job.tally.failures:
        raise typer.Exit(status.ROWS_FAILED)
