"""slotwise batch"""

from pathlib import Path
from typing import Annotated

import typer

from slotwise.cli import status
from slotwise.cli.flags import Generation, Loading, ModelName, flag, with_groups


@with_groups
def batch(
    *,
    model: ModelName,
    source: Annotated[
        Path, typer.Argument(metavar="INPUT", help="A JSONL file, or - for standard input.")
    ],
    output: Annotated[Path, flag("--output -o", "FILE", "The JSONL file to write.")],
    prompt: Annotated[
        str | None, flag("--prompt", "TEMPLATE", "Build prompts from columns: '{{question}}'.")
    ] = None,
    n: Annotated[int, flag("-n", "N", "Answers for each row.")] = 1,
    output_column: Annotated[
        str, flag("--output-column", "NAME", "The column for the answer.")
    ] = "response",
    limit: Annotated[int | None, flag("--limit", "N", "Run only the first N rows.", min=1)] = None,
    overwrite: Annotated[
        bool, flag("--overwrite", None, "Discard the output and start again.")
    ] = False,
    generation: Generation,
    loading: Loading,
) -> None:
    """Answer every row of a JSONL file. The same command resumes a job that was stopped."""
    from slotwise.cli.progress import Report
    from slotwise.cli.pull import fetch
    from slotwise.cli.session import loaded
    from slotwise.jobs.job import open_job
    from slotwise.jobs.recipe import Recipe

    settings = loading.settings()
    recipe = Recipe(
        prompt=prompt,
        system=generation.system,
        raw=generation.raw,
        output_column=output_column,
        options=generation.options(n=n),
    )
    with open_job(source, output, recipe, lambda: fetch(model), limit, overwrite) as job:
        report = Report(job, output)
        report.opening()
        if job.tally.done < job.tally.total:
            with loaded(job.model_path, settings) as (portal, running):
                report.follow(portal.start_task_soon(job.run, running, settings.max_queue), running)
        report.summary()
    if job.tally.failures:
        raise typer.Exit(status.ROWS_FAILED)
