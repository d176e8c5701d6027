"""What the commands that run a job share: their flags, and the model that they load."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from slotwise.cli import console
from slotwise.cli.flags import LoadingFlags, Replicas, bad_flag, flag
from slotwise.cli.pull import fetch
from slotwise.settings import RunnerSettings, Settings

if TYPE_CHECKING:
    from slotwise.jobs.hosts import JobModel, ModelHost, Start
    from slotwise.jobs.launch import MakeAnswerer
    from slotwise.jobs.source import Source
    from slotwise.jobs.task import Task
    from slotwise.request.defaults import ModelDefaults
    from slotwise.supervisor.supervisor import Provisioner

# The job bounds what it sends, so the queue need not.
_MAX_CHOICES = 1_000_000

Input = Annotated[
    Path,
    typer.Argument(
        metavar="INPUT",
        help="JSONL, JSON, CSV, TSV, xlsx or Parquet: a file, a quoted pattern, "
        "hf://datasets/..., or - for standard input.",
    ),
]


@dataclass
class JobFlags:
    output: Annotated[
        Path | None, flag("--output -o", "FILE", "The JSONL, CSV, TSV, xlsx or Parquet to write.")
    ] = None
    limit: Annotated[int | None, flag("--limit", "N", "Run only the first N rows.", min=1)] = None
    retries: Annotated[
        int, flag("--retries", "N", "New attempts for rows that failed, or were cut off.", min=0)
    ] = 0
    overwrite: Annotated[bool, flag("--overwrite", None, "Discard the output and start again.")] = (
        False
    )
    log: Annotated[Path | None, flag("--log", "FILE", "Append progress to this file too.")] = None

    def require_output(self) -> Path:
        if self.output is None:
            raise bad_flag("--output", "give the file to write, as in -o answers.jsonl")
        return self.output

    def run(
        self,
        source: "Source",
        task: "Task",
        make_answerer: "MakeAnswerer",
        host: "ModelHost",
        **more: Any,
    ) -> None:
        """Ends the command if rows failed. `more` are further keywords of `run_job`."""
        from slotwise.jobs.formats import local_files
        from slotwise.jobs.launch import run_job

        output = self.require_output()
        used = [output, *(local_files(source.path) if source.path and self.log else ())]
        if self.log and self.log.resolve() in map(Path.resolve, used):
            raise bad_flag("--log", "it needs a file of its own")
        more |= {name: getattr(self, name) for name in ("limit", "retries", "overwrite", "log")}
        if run_job(source, output, task, make_answerer, host, **more).failures:
            raise typer.Exit(console.ROWS_FAILED)


@dataclass
class HostFlags:
    ray: Annotated[
        str | None, flag("--ray", "ADDRESS", "Run on this Ray cluster: HOST:PORT, or auto.")
    ] = None
    replicas: Replicas = None

    def host(self, context: typer.Context, model: str, loading: LoadingFlags) -> "OwnHost":
        settings = loading.settings(replicas=self.replicas, max_queue=_MAX_CHOICES)
        return OwnHost(model, settings, context.with_resource(_provisioning(model, self.ray)))


@dataclass
class OwnHost:
    """Loads the model for this job alone."""

    name: str
    settings: Settings
    provisioner: "Provisioner"

    @cached_property
    def path(self) -> Path:
        return fetch(self.name)

    @cached_property
    def defaults(self) -> "ModelDefaults":
        from slotwise.client.opening import model_defaults

        return model_defaults(self.name, self.settings)

    def identify(self, output: Path) -> str:
        from slotwise.jobs.hosts import check_not_model
        from slotwise.models.fingerprint import fingerprint

        check_not_model(output, self.path)
        found = fingerprint(self.path)
        self.settings = RunnerSettings.of(self.settings, fingerprint=found)
        return found

    @contextmanager
    def running(self) -> Iterator[tuple["JobModel", "Start"]]:
        from slotwise.client.host import LoopThread
        from slotwise.jobs.hosts import LocalModel

        loop = LoopThread(self.path, self.settings, self.provisioner, use_uvloop=True)
        with closing(loop):
            yield LocalModel(loop.model.supervisor), loop.start


@contextmanager
def _provisioning(model: str, ray: str | None) -> Iterator["Provisioner"]:
    from slotwise.jobs.cluster.connection import connected
    from slotwise.supervisor.local import provision_locally

    if ray is None:
        yield provision_locally
        return
    with connected(ray):
        # Only now is Ray known to be installed.
        from slotwise.jobs.cluster.provisioner import provision_cluster

        yield lambda supervisor: provision_cluster(model, supervisor)
