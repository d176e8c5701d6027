"""What fails a batch as a whole, before any row runs."""

from contextlib import closing
from pathlib import Path

from slotwise.api.batches.pacing import paced
from slotwise.api.batches.records import Batch, Fault
from slotwise.api.batches.upload import MAX_LINES
from slotwise.jobs.batch_lines import Ids, LinesTask
from slotwise.jobs.formats import read_rows
from slotwise.jobs.rows import RowError
from slotwise_protocol.errors import SlotwiseError

_MAX_FAULTS = 100
_MAX_NAMES = 64


def validate(batch: Batch, source: Path) -> set[str]:
    """Counts the rows or fails the batch. Returns the names of the models that it asks for."""
    ids, task, names = Ids(), LinesTask(endpoint=batch.endpoint), set[str]()
    faults, unfit, total = list[Fault](), list[Fault](), 0
    try:
        with closing(read_rows(source)) as rows:
            for row in paced(rows):
                if (total := row.position) > MAX_LINES or len(faults) == _MAX_FAULTS:
                    break
                if fault := ids.fault(row):
                    faults.append(Fault(*fault, "custom_id", total))
                try:
                    line = task.line(row)
                except RowError as error:
                    if len(unfit) < _MAX_FAULTS:
                        unfit.append(Fault(error.cause, f"row {total}: {error}", None, total))
                else:
                    if len(names) <= _MAX_NAMES:
                        names.add(line.model)
    except SlotwiseError as error:
        faults.append(Fault("invalid_json_line", error.message.replace(str(source), "the file")))
    if total > MAX_LINES:
        faults.append(Fault("too_many_tasks", f"the file has over {MAX_LINES:,} rows"))
    if len(names) > _MAX_NAMES:
        faults.append(Fault("too_many_models", f"the rows name over {_MAX_NAMES} models", "model"))
    if faults or not names:
        batch.fail(*(faults or unfit or [Fault("empty_file", "the file has no rows")]))
    else:
        batch.request_counts.total, batch.in_progress_at = total, batch.created_at
    return names
