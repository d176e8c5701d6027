"""The one path of every job, from the shell or from Python: check, load, run, report, finish."""

import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager
from pathlib import Path

from slotwise.jobs.hosts import JobModel, ModelHost, Start
from slotwise.jobs.job import Job, JobCounts, OpenOutput
from slotwise.jobs.output import open_output
from slotwise.jobs.progress import JobReport, ReadProgress
from slotwise.jobs.source import Source
from slotwise.jobs.task import Answerer, Task

CHOICES_A_RUNNER = 8192

# Runs on the model's event loop. It refuses a model that would fail every row.
MakeAnswerer = Callable[[JobModel], Awaitable[Answerer]]


def run_job(
    source: Source,
    output: Path,
    task: Task,
    make_answerer: MakeAnswerer,
    host: ModelHost,
    *,
    limit: int | None = None,
    retries: int = 0,
    overwrite: bool = False,
    log: Path | None = None,
    open_output: OpenOutput = open_output,
) -> JobCounts:
    """Blocks until every row is in the output. The model is loaded only if rows are left."""
    with closing(ReadProgress(source.name)) as reading:

        def identify() -> str:
            reading.close()  # a job asks once it has read its input
            return host.identify(output)

        job = Job(
            reading.counting(source),
            output,
            task,
            identify,
            limit=limit,
            retries=retries,
            overwrite=overwrite,
            open_output=open_output,
        )
    with closing(job), JobReport(job, log) as report:
        if job.tally.done < job.tally.total:
            with host.running() as (model, start):

                async def answer_rows() -> None:
                    answer = await make_answerer(model)
                    await job.run(answer, CHOICES_A_RUNNER, lambda: model.replicas)

                with started(start, answer_rows) as work:
                    report.follow(work, model)
        job.finish()
        report.summary()
    return job.tally


@contextmanager
def started(start: Start, work: Callable[[], Awaitable[None]]) -> Iterator[Future[None]]:
    """Leaving the block cancels the work, and waits while it saves the rows that have ended."""
    working, is_wanted = threading.Lock(), True

    async def guarded() -> None:
        with working:
            if is_wanted:
                await work()

    try:
        future = start(guarded)
        try:
            yield future
        finally:
            future.cancel()
    finally:
        is_wanted = False
        with working:
            pass
