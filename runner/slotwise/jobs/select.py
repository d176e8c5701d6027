"""`slotwise select`: one SQL query over the table `input`, into a file that is replaced at once.

The next job's journal is bound to these rows and their order. So a query runs on one thread from
a fixed seed, and is not run again while its output was made from the same input and query.
"""

import sys
from contextlib import ExitStack, closing, nullcontext
from functools import partial
from hashlib import sha256
from io import StringIO
from pathlib import Path

from slotwise.data.rows import Row, counted
from slotwise.data.source import Source
from slotwise.jobs.errors import occupied
from slotwise.jobs.journal import Journal, State
from slotwise.jobs.output import Output, check_finished, open_output
from slotwise.jobs.progress import ReadProgress, repeating
from slotwise.jobs.query import Query, stage
from slotwise.jobs.task import Attempt, Result

_KIND = "select"


def select(
    source: Source, sql: str, target: Path, overwrite: bool = False, progress: bool = True
) -> None:
    """Replaces only what an earlier `select` wrote, unless `overwrite` is set."""
    query, say = Query(sql), partial(print, file=sys.stderr if progress else StringIO())
    with open_output(source.path, target) as output, ExitStack() as stack:
        check_finished(source.path)
        journal = None if overwrite else _own_journal(output, stack)
        with closing(ReadProgress(source.name, progress)) as reading:
            staged = stage(reading.counting(source), query.columns, output.claim.folder)
        origin = sha256(f"{staged.digest}\0{sql}".encode()).hexdigest()
        if journal and output.made_from(journal) == origin and target.exists():
            say(f"Nothing to run: {target} was made from this input and query.")
            return
        draft = output.claim.folder / f"draft{target.suffix}"
        with repeating(lambda: query.state) if progress else nullcontext():
            rows = query.run(staged, draft)
        if not overwrite:  # the query may have taken long
            _check_ours(output, journal)
        if not journal:
            journal = Journal.create(output.journal_path, State(_KIND, "", ""))
            stack.callback(journal.close)
            journal.record([(Attempt(Row(1, b"{}")), Result(b""))])  # or else it is ignored
        output.replace(journal, draft, origin)
        output.claim.waiting_rows.unlink(missing_ok=True)  # of a job that this one overwrote
    say(f"{counted(rows)} in {target}.")


def _own_journal(output: Output, stack: ExitStack) -> Journal | None:
    if journal := Journal.find(output.journal_path):
        stack.callback(journal.close)
    _check_ours(output, journal)
    return journal


def _check_ours(output: Output, journal: Journal | None) -> None:
    if not journal:
        output.check_unused()
    elif journal.state.kind != _KIND:
        raise occupied(f"{output.path} belongs to another job")
    elif not output.is_published_by(journal):
        raise occupied(f"{output.path} was edited or replaced")
