"""The steps of `slotwise batch`, which are too slow to import for --help."""

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

import typer

from slotwise.cli import batch_lines
from slotwise.cli.progress import Reading, Report
from slotwise.client.host import Host
from slotwise.jobs.answers import Answers
from slotwise.jobs.batch_lines import Ids
from slotwise.jobs.cluster.connection import connected
from slotwise.jobs.formats import read_rows
from slotwise.jobs.job import Job
from slotwise.jobs.lines_task import LinesTask
from slotwise.jobs.recipe import Recipe
from slotwise.jobs.recipe_task import RecipeTask
from slotwise.jobs.rows import Row, refusal
from slotwise.models.fingerprint import fingerprint
from slotwise.settings import RunnerSettings, Settings
from slotwise.supervisor.local import provision_locally
from slotwise.supervisor.supervisor import Provisioner

_CHOICES_A_RUNNER = 8192


def open_input(
    context: typer.Context, source: Path, recipe: Recipe, reading: Reading
) -> tuple[RecipeTask | LinesTask, Iterator[Row]]:
    """The kind of job that the rows ask for, and the rows."""
    task = RecipeTask(recipe)
    reader = context.with_resource(closing(read_rows(source, task.wanted_columns)))
    are_lines, rows = batch_lines.sniff(reading.counting(reader))
    if not are_lines:
        return task, rows
    batch_lines.refuse_flags(context)
    return LinesTask(recipe.options.seed), Ids().checked(rows)


def provisioner_for(context: typer.Context, model: str, ray: str | None) -> Provisioner:
    if ray is None:
        return provision_locally
    context.with_resource(connected(ray))
    # Only now is Ray known to be installed.
    from slotwise.jobs.cluster.provisioner import provision_cluster

    return partial(provision_cluster, model)


def identify(reading: Reading, model_path: Callable[[], Path], output: Path) -> str:
    reading.close()  # a job asks once it has read its input
    if output.exists() and output.samefile(model_path()):
        raise refusal(f"the output {output} is the model")
    return fingerprint(model_path())


def answer_rows(
    job: Job,
    task: RecipeTask | LinesTask,
    name: str,
    path: Path,
    settings: Settings,
    provisioner: Provisioner,
    report: Report,
) -> None:
    settings = RunnerSettings.of(settings, fingerprint=job.model)
    with closing(Host(path, settings, provisioner, use_uvloop=True)) as host:
        model = host.model
        if isinstance(task, LinesTask):
            answers = batch_lines.answerer(task, name, path, model)
        else:
            answers = checked = Answers.of(task, model)
            host.call(checked.check)
        work = host.start(lambda: job.run(answers, _CHOICES_A_RUNNER, lambda: model.replicas))
        report.follow(work, model)
