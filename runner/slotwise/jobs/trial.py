"""A dry run: every prompt is rendered and counted, and nothing is written."""

from collections import Counter
from dataclasses import dataclass, field

from slotwise.client import Model
from slotwise.jobs.agenda import Agenda
from slotwise.jobs.answers import ROW_FAULTS, Answers
from slotwise.jobs.flight import fly
from slotwise.jobs.recipe_task import RecipeTask
from slotwise.jobs.rows import RowError
from slotwise.jobs.task import Attempt
from slotwise_protocol.errors import ErrorCode, SlotwiseError

SHOWN_PROMPTS = 3
SHOWN_ROWS = 20


@dataclass
class Trial:
    window: int
    rows: int = 0  # begun so far
    lengths: Counter[int] = field(default_factory=Counter)  # rows by their prompt's tokens
    failures: Counter[str] = field(default_factory=Counter)
    # These hold the earliest rows only, by position.
    prompts: dict[int, tuple[int, str]] = field(default_factory=dict)
    notes: dict[int, str] = field(default_factory=dict)

    def note(self, position: int, text: str) -> None:
        self.notes = dict(sorted((self.notes | {position: text}).items())[:SHOWN_ROWS])


async def try_out(
    trial: Trial, task: RecipeTask, agenda: Agenda, model: Model, max_choices: int
) -> None:
    """Fills `trial` in, which another thread may watch."""
    answers = Answers.of(task, model)
    await answers.check()
    first: dict[int, list[int]] = {}

    async def count(attempt: Attempt) -> None:
        position = attempt.row.position
        trial.rows += 1
        try:
            ids = await model.tokenize(answers.prompt(attempt.row))
        except (RowError, SlotwiseError) as error:
            if isinstance(error, SlotwiseError) and error.code not in ROW_FAULTS:
                raise
            trial.failures[error.cause if isinstance(error, RowError) else error.code.value] += 1
            trial.note(position, str(error))
            return
        trial.lengths[len(ids)] += 1
        first[position] = ids
        if len(first) > SHOWN_PROMPTS:
            del first[max(first)]
        if len(ids) >= trial.window:
            trial.note(position, f"{len(ids):,} tokens do not fit the window")
            if not task.recipe.options.truncate:
                trial.failures[ErrorCode.CONTEXT_LENGTH_EXCEEDED.value] += 1

    await fly(agenda, count, max_choices)
    for position, ids in sorted(first.items()):
        trial.prompts[position] = len(ids), await model.detokenize(ids)
