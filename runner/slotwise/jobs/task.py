"""What a kind of job tells the engine: a `Task` before the model loads, an `Answerer` after."""

from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from slotwise.data.rows import Row
from slotwise.jobs.chaining import JobColumns

# Lines without these hold no answer that was cut off or looped, and need not be parsed to find one.
CUT_MARK = b'"finish_reason":"length"'
LOOP_MARK = b'"finish_reason":"repetition"'


# These and `Row` are made for every row, and a frozen class takes several times as long to make.
@dataclass(slots=True)
class RowCost:
    """What a row will ask of the model."""

    prompt: bytes = b""  # rows that begin alike run together
    choices: int = 1
    size_bytes: int = 0  # held in memory while it is in flight


@dataclass(slots=True)
class Attempt:
    row: Row
    number: int = 0  # counted over all runs
    earlier_lines: bytes = b""  # what the attempt before this one came to


@dataclass(slots=True)
class Result:
    lines: bytes  # JSONL, one line or more
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cause: str | None = None
    error: str | None = None
    worth_retrying: bool = False  # in this run, with nothing changed but the randomness


# A row's own failure is a result. Raising stops the job, and the row runs again on resuming.
Answerer = Callable[[Attempt], Awaitable[Result]]


class Task(Protocol):
    kind: str
    wanted_columns: Collection[str]  # by these the header of a table is known

    @property
    def seed(self) -> int | None:
        """For the summary. None where nothing is random."""

    def settings(self) -> str:
        """All but the model and the rows that decides the output, as JSON for the journal."""

    def resume(self, settings: str) -> list[str]:
        """Takes over what an earlier run chose, and names each change that rules out resuming."""

    def cost(self, row: Row) -> RowCost:
        """Raises RowError for a row that cannot run. The answerer gets it too, to word that."""

    def count_cut(self, lines: bytes) -> int:
        """How many answers in a row's output met a length limit, without failing."""

    def can_improve(self, lines: bytes) -> bool:
        """Whether such an answer could be longer in this run."""


@runtime_checkable
class ColumnTask(Task, Protocol):
    """A kind of job whose output is the input's rows, with more columns."""

    @property
    def written(self) -> JobColumns: ...


@runtime_checkable
class TextTask(Task, Protocol):
    """A kind of job that sets the limits of its own answers, and so knows why they end."""

    def count_loops(self, lines: bytes) -> int:
        """How many answers in a row's output were ended for repeating, without failing."""

    def has_more_room(self, lines: bytes) -> bool:
        """Whether an answer met a limit that has since been raised. It is then made again."""
