"""slotwise batch"""

from contextlib import closing
from dataclasses import dataclass, fields
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from slotwise.cli import console
from slotwise.cli.flags import (
    GenerationFlags,
    LoadingFlags,
    ModelName,
    Replicas,
    bad_flag,
    flag,
    text_of,
    with_groups,
)
from slotwise.cli.pull import fetch

if TYPE_CHECKING:
    from slotwise.jobs.batch_lines import Send
    from slotwise.request.defaults import ModelDefaults
    from slotwise.supervisor.supervisor import Supervisor

_RECIPE_FLAGS = {"prompt", "prompt_file", "n", "output_column", "dry_run"} | {
    field.name for field in fields(GenerationFlags) if field.name != "seed"
}
# The job bounds what it sends, so the queue need not.
_MAX_CHOICES = 1_000_000


@dataclass
class RowFlags:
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
    rows: RowFlags,
    dry_run: Annotated[
        bool, flag("--dry-run", None, "Show prompts, token counts and bad rows; write nothing.")
    ] = False,
    overwrite: Annotated[
        bool, flag("--overwrite", None, "Discard the output and start again.")
    ] = False,
    log: Annotated[Path | None, flag("--log", "FILE", "Append progress to this file too.")] = None,
    generation: GenerationFlags,
    ray: Annotated[
        str | None, flag("--ray", "ADDRESS", "Run on this Ray cluster: HOST:PORT, or auto.")
    ] = None,
    replicas: Replicas = None,
    loading: LoadingFlags,
) -> None:
    """Answer every row of a file. The same command resumes a job that was stopped."""
    from slotwise.cli.progress import JobReport, ReadProgress, show_dry_run
    from slotwise.client.opening import model_defaults
    from slotwise.jobs import launch
    from slotwise.jobs.dry_run import JobPreview
    from slotwise.jobs.formats import read_rows
    from slotwise.jobs.job import Job
    from slotwise.jobs.recipe import Recipe
    from slotwise.jobs.recipe_task import RecipeTask

    settings = loading.settings(replicas=1 if dry_run else replicas, max_queue=_MAX_CHOICES)
    defaults, given = model_defaults(model, settings), generation.given()
    recipe = Recipe(
        prompt=text_of("--prompt", rows.prompt, rows.prompt_file),
        system=generation.system,
        raw=generation.raw,
        think=generation.think,
        output_column=rows.output_column,
        options=generation.options(defaults.options, n=rows.n),
        defaults=defaults,
    )
    if output is None and not dry_run:
        raise bad_flag("--output", "give the file to write, as in -o answers.jsonl")
    reading = context.with_resource(closing(ReadProgress(source)))
    by_recipe = RecipeTask(recipe, [*given, "window"] if settings.ctx else given)
    reader = context.with_resource(closing(read_rows(source, by_recipe.wanted_columns)))
    task, found = launch.choose_task(by_recipe, reading.counting(reader), given.get("seed"))
    if task is not by_recipe:
        _refuse_recipe_flags(context)
    if dry_run:
        preview = JobPreview(source, found, by_recipe, rows.limit)
        reading.close()
        show_dry_run(preview, fetch(model), settings)
        raise typer.Exit(console.ROWS_FAILED if preview.failures else 0)
    assert output
    if log and log.resolve() in (source.resolve(), output.resolve()):
        raise bad_flag("--log", "it needs a file of its own")
    provisioner = context.with_resource(launch.provisioning(model, ray))
    model_path = cache(lambda: fetch(model))

    def identify() -> str:
        reading.close()  # a job asks once it has read its input
        return launch.identify(model_path(), output)

    how: dict[str, Any] = {"limit": rows.limit, "retries": rows.retries, "overwrite": overwrite}
    job = Job(source, output, task, identify, rows=found, **how)
    with closing(job), JobReport(job, task.seed, log) as report:
        if job.tally.done < job.tally.total:
            sender = partial(_line_sender, model, model_path())
            with launch.started(job, model_path(), settings, provisioner, sender) as (work, loaded):
                report.follow(work, loaded)
        job.finish()
        report.summary()
    if job.tally.failures:
        raise typer.Exit(console.ROWS_FAILED)


def _refuse_recipe_flags(context: typer.Context) -> None:
    for option in context.command.params:
        origin = context.get_parameter_source(option.name or "")
        if option.name in _RECIPE_FLAGS and origin and origin.name != "DEFAULT":
            cause = "it does not apply to OpenAI batch lines, which each hold a whole request"
            raise bad_flag("/".join(option.opts + option.secondary_opts), cause)


def _line_sender(name: str, path: Path, supervisor: "Supervisor", kept: "ModelDefaults") -> "Send":
    from slotwise.api.model_client import ModelClient
    from slotwise.api.openai.endpoints import answer_line
    from slotwise.models.installed import as_installed

    client = partial(ModelClient, as_installed(name, path), lambda: supervisor, job_defaults=kept)
    return lambda line, seed: answer_line(client(), line, seed)
