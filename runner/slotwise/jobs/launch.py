"""Starts a job on a model of its own: which kind of job it is, and where its runners go."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager
from functools import partial
from itertools import chain, islice
from pathlib import Path

from slotwise.client.host import LoopThread
from slotwise.client.model import Model
from slotwise.jobs.batch_lines import CustomIds, LinesTask, Send, is_batch_line
from slotwise.jobs.cluster.connection import connected
from slotwise.jobs.job import Job
from slotwise.jobs.recipe_task import RecipeAnswerer, RecipeTask
from slotwise.jobs.rows import Row, job_error
from slotwise.jobs.task import Answerer
from slotwise.models.fingerprint import fingerprint
from slotwise.request.defaults import ModelDefaults
from slotwise.settings import RunnerSettings, Settings
from slotwise.supervisor.local import provision_locally
from slotwise.supervisor.supervisor import Provisioner, Supervisor

_CHOICES_A_RUNNER = 8192
_MAX_BROKEN_AT_START = 100


def choose_task(
    task: RecipeTask, rows: Iterator[Row], seed: int | None
) -> tuple[RecipeTask | LinesTask, Iterator[Row]]:
    """`task`, unless the first whole row is a batch line. And the rows: a pipe is read once."""
    seen = []
    for row in islice(rows, _MAX_BROKEN_AT_START):
        seen.append(row)
        if not row.broken:
            break
    if any(map(is_batch_line, seen)):
        lines = LinesTask(seed, defaults=task.recipe.defaults)
        return lines, CustomIds().checked(chain(seen, rows))
    return task, chain(seen, rows)


@contextmanager
def provisioning(model: str, ray: str | None) -> Iterator[Provisioner]:
    if ray is None:
        yield provision_locally
        return
    with connected(ray):
        # Only now is Ray known to be installed.
        from slotwise.jobs.cluster.provisioner import provision_cluster

        yield partial(provision_cluster, model)


def identify(model_path: Path, output: Path) -> str:
    if output.exists() and output.samefile(model_path):
        raise job_error(f"the output {output} is the model")
    return fingerprint(model_path)


@contextmanager
def started(
    job: Job,
    path: Path,
    settings: Settings,
    provisioner: Provisioner,
    sender: Callable[[Supervisor, ModelDefaults], Send],
) -> Iterator[tuple[Future[None], Model]]:
    """Runs the job on another thread until the block ends. `sender` is for batch lines."""
    settings = RunnerSettings.of(settings, fingerprint=job.model)
    with closing(LoopThread(path, settings, provisioner, use_uvloop=True)) as host:
        model = host.model
        answer: Answerer
        if isinstance(job.task, LinesTask):
            send = sender(model.supervisor, job.task.defaults.under(settings.ctx))
            answer = partial(job.task.answer, send)
        else:
            assert isinstance(job.task, RecipeTask)
            answer = answers = RecipeAnswerer.of(job.task, model)
            host.call(answers.check)
        yield host.start(lambda: job.run(answer, _CHOICES_A_RUNNER, lambda: model.replicas)), model
