"""Files and batches, as they are stored and, but for our own fields, as they are shown."""

import secrets
import time
from typing import Any, ClassVar

from msgspec import Struct, field
from msgspec.structs import asdict

# 2 added `owner`, which a release that knows only 1 would ignore.
VERSION = 2
_NOT_SHOWN = ("version", "owner", "models", "sampling", "answered")


def now() -> int:
    return int(time.time())


class Record(Struct, kw_only=True):
    """A new field needs a default."""

    noun: ClassVar[str]
    folder: ClassVar[str]
    prefix: ClassVar[str]

    version: int = VERSION
    id: str
    # Stands for the API key that it was stored under. Version 1 recorded none.
    owner: str | None = None
    created_at: int = field(default_factory=now)

    @classmethod
    def new_id(cls) -> str:
        """Ids sort by age, so a page of a list needs no other record read."""
        return f"{cls.prefix}{time.time_ns():016x}{secrets.token_hex(8)}"

    def shown(self) -> dict[str, object]:
        fields = {k: v for k, v in asdict(self).items() if k not in _NOT_SHOWN}
        return {"object": self.noun, **fields}


class File(Record, kw_only=True):
    noun = "file"
    folder = "files"
    prefix = "file-"

    bytes: int
    filename: str
    purpose: str
    status: str = "processed"


class Counts(Struct):
    total: int = 0
    completed: int = 0
    failed: int = 0


class BatchError(Struct):
    code: str
    message: str
    param: str | None = None
    line: int | None = None


class BatchErrors(Struct):
    data: list[BatchError]
    object: str = "list"


class Batch(Record, kw_only=True):
    noun = "batch"
    folder = "batches"
    prefix = "batch_"

    endpoint: str
    input_file_id: str
    completion_window: str
    metadata: dict[str, str] | None = None
    status: str = "in_progress"
    request_counts: Counts = field(default_factory=Counts)
    errors: BatchErrors | None = None
    output_file_id: str | None = None
    error_file_id: str | None = None
    in_progress_at: int | None = None
    finalizing_at: int | None = None
    completed_at: int | None = None
    failed_at: int | None = None
    cancelling_at: int | None = None
    cancelled_at: int | None = None
    expires_at: None = None
    expired_at: None = None
    # The identity of the model that each name in the rows meant to the server that took the batch.
    # Only one that agrees runs it. Version 1 recorded the model's name instead.
    models: dict[str, str] = {}
    # By name, each model's own sampling. A batch that began without it goes on so.
    sampling: dict[str, dict[str, Any]] = {}
    # The names whose models have answered a row, and so are known to load.
    answered: set[str] = set()

    @property
    def live(self) -> bool:
        return self.status in ("in_progress", "cancelling")

    def fail(self, *faults: BatchError) -> None:
        self.status, self.failed_at, self.errors = "failed", now(), BatchErrors(list(faults))
