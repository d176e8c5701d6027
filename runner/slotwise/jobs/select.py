"""`slotwise select`: one SQL query over the table `input`, into a file that is replaced at once.

The next job's journal is bound to these rows and their order. So a query runs on one thread from
a fixed seed, and is not run again while its output was made from the same input and query.
"""

import fcntl
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import partial
from hashlib import sha256
from io import StringIO
from pathlib import Path

from slotwise.data.rows import Row, counted
from slotwise.data.source import Source
from slotwise.jobs.errors import job_error, occupied
from slotwise.jobs.journal import Journal, State
from slotwise.jobs.output import Output, open_output
from slotwise.jobs.progress import ReadProgress, repeating
from slotwise.jobs.query import Query, stage
from slotwise.jobs.task import Attempt, Result

_KIND = "select"


def select(
    source: Source, sql: str, target: Path, overwrite: bool = False, progress: bool = True
) -> None:
    """Replaces only what an earlier `select` wrote, unless `overwrite` is set."""
    query, say = Query(sql), partial(print, file=sys.stderr if progress else StringIO())
    with _claimed(source, target, overwrite) as (output, journal):
        present = journal and output.made_from(journal)
    with _scratch_folder(target) as folder:
        with closing(ReadProgress(source.name, progress)) as reading:
            staged = stage(reading.counting(source), query.columns, folder)
        origin = sha256(f"{staged.digest}\0{sql}".encode()).hexdigest()
        if origin == present and target.exists():
            say(f"Nothing to run: {target} was made from this input and query.")
            return
        draft = folder / f"draft{target.suffix}"
        with repeating(lambda: query.state) if progress else nullcontext():
            rows = query.run(staged, draft)
        with _claimed(source, target, overwrite) as (output, journal), ExitStack() as stack:
            if not journal:
                journal = Journal.create(output.journal_path, State(_KIND, "", ""))
                stack.callback(journal.close)
                journal.record([(Attempt(Row(1, b"{}")), Result(b""))])  # or else it is ignored
            output.replace(journal, draft, origin)
    say(f"{counted(rows)} in {target}.")


@contextmanager
def _claimed(
    source: Source, target: Path, overwrite: bool
) -> Iterator[tuple[Output, Journal | None]]:
    """Held only briefly: a new output's lock is an empty file, which a kill would leave."""
    with open_output(source.path, target) as output, ExitStack() as stack:
        journal = None if overwrite else Journal.find(output.journal_path)
        if journal:
            stack.callback(journal.close)
            if journal.state.kind != _KIND:
                raise occupied(f"{target} belongs to another job")
            if not output.is_published_by(journal):
                raise occupied(f"{target} was edited or replaced")
        elif not overwrite:
            output.check_unused()
        yield output, journal


@contextmanager
def _scratch_folder(target: Path) -> Iterator[Path]:
    """On the output's disk, as /tmp may be memory. Its name lets the next run clear it."""
    real = Path(os.path.realpath(target))
    folder = real.with_name(f".{real.name}.slotwise")
    folder.mkdir(exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    with ExitStack() as stack:
        stack.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise job_error(f"another run is writing {target}") from None
        stack.callback(shutil.rmtree, folder)
        for left in folder.iterdir():
            left.unlink()
        yield folder
