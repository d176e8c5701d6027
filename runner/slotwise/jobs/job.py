"""A batch job: check everything, run the rows that are left, keep the journal and the output."""

import os
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import anyio

from slotwise.client import Model
from slotwise.jobs.fingerprint import fingerprint
from slotwise.jobs.flight import Flight
from slotwise.jobs.journal import Journal
from slotwise.jobs.jsonl import JsonlFile, open_jsonl
from slotwise.jobs.output import Output
from slotwise.jobs.prompts import Prompter
from slotwise.jobs.recipe import Recipe
from slotwise.jobs.results import RESERVED_COLUMNS, Result
from slotwise.jobs.rows import refusal
from slotwise.jobs.survey import survey
from slotwise_protocol.errors import SlotwiseError

COMMIT_EVERY_S = 0.2
SHOWN_ERRORS = 5


@dataclass
class Tally:
    """Rows are counted over all runs of the job, tokens and errors over this one."""

    total: int
    done: int = 0
    failures: Counter[str] = field(default_factory=Counter)
    prompt_tokens: int = 0
    completion_tokens: int = 0
    first_errors: list[str] = field(default_factory=list)

    def add(self, result: Result) -> None:
        self.done += 1
        self.prompt_tokens += result.prompt_tokens
        self.completion_tokens += result.completion_tokens
        if result.cause and result.error:
            self.failures[result.cause] += 1
            if len(self.first_errors) < SHOWN_ERRORS:
                self.first_errors.append(result.error)


class Job:
    """No existing file is harmed before `run`, which needs a loaded model."""

    def __init__(
        self,
        rows: JsonlFile,
        output: Output,
        journal: Journal | None,
        recipe: Recipe,
        limit: int | None,
        find_model: Callable[[], Path],
    ) -> None:
        self._rows, self._output, self._journal = rows, output, journal
        self.recipe = recipe.seeded(journal.recipe if journal else None)
        self.survey = survey(rows.name, rows, limit, Prompter(recipe), journal)
        self.tally = Tally(self.survey.rows)
        if journal:
            self._refuse_if(*self.recipe.changes_since(journal.recipe), self.survey.change)
            self._refuse_if(None if output.follows(journal) else "the file was edited or replaced")
        self.model_path = find_model()
        if output.path.samefile(self.model_path):
            raise refusal(f"the output {output.path} is the model")
        self._model = fingerprint(self.model_path)
        if journal:
            self._refuse_if(None if self._model == journal.model else "the model is another one")
            output.extend(journal)
            causes = journal.causes(self.tally.total)
            self.tally.done = causes.total()
            self.tally.failures.update({cause: n for cause, n in causes.items() if cause})

    async def run(self, model: Model, max_queue: int) -> None:
        self._check_fit(model)
        if self._journal:
            await self._run(model, max_queue, self._journal)
            return
        # In this order, a crash leaves the old job or the new one, never a mix.
        self._output.clear()
        journal = Journal.create(self._output.journal_path, self._model, self.recipe)
        with closing(journal):
            await self._run(model, max_queue, journal)

    async def _run(self, model: Model, max_queue: int, journal: Journal) -> None:
        def finish(result: Result) -> None:
            journal.add(result)
            self.tally.add(result)

        def save() -> None:
            journal.commit()
            self._output.extend(journal)

        async def keep_saving() -> None:
            while True:
                await anyio.sleep(COMMIT_EVERY_S)
                save()

        rows = islice(self._rows, self.tally.total)
        left = (row for row in rows if journal.digest(row.position) is None)
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(keep_saving)
                await Flight(model, self.recipe, max_queue, finish).run(left)
                tasks.cancel_scope.cancel()
        except* (SlotwiseError, OSError, sqlite3.Error) as group:
            error: BaseException = group
            while isinstance(error, BaseExceptionGroup):
                error = error.exceptions[0]
            raise error from None
        finally:
            save()
        if self.tally.done < self.tally.total:
            raise refusal(f"{self._rows.name} became shorter while the job ran")

    def _refuse_if(self, *changes: str | None) -> None:
        if any(changes):
            raise refusal(
                f"cannot resume {self._output.path}: {'; '.join(filter(None, changes))}. "
                "Use --overwrite to start again, or another -o"
            )

    def _check_fit(self, model: Model) -> None:
        """Mistakes that would fail every row."""
        if self.recipe.system is not None and model.info.chat_template is None:
            raise refusal("--system needs a chat template, and this model has none")
        if max(self.recipe.options.logit_bias, default=0) >= model.info.vocabulary:
            raise refusal(f"--logit-bias: the model's last token is {model.info.vocabulary - 1}")


@contextmanager
def open_job(
    source: Path,
    target: Path,
    recipe: Recipe,
    find_model: Callable[[], Path],
    limit: int | None = None,
    overwrite: bool = False,
) -> Iterator[Job]:
    """`find_model` may download, so it is called after every check that can do without it."""
    if recipe.output_column in ("", *RESERVED_COLUMNS):
        raise refusal(f"--output-column cannot be {recipe.output_column!r}")
    with ExitStack() as stack:
        rows = stack.enter_context(open_jsonl(source))
        output = stack.enter_context(closing(Output(target)))
        for path in (target, output.journal_path):
            if path.exists() and os.path.samestat(path.stat(), os.fstat(rows.descriptor)):
                raise refusal(f"writing {path} would destroy the input; choose another -o")
        if not os.access(output.journal_path.parent, os.W_OK):
            raise refusal(f"cannot write the journal {output.journal_path}: permission denied")
        try:
            journal = None if overwrite else Journal.find(output.journal_path)
            if journal:
                stack.callback(journal.close)
            elif output.size and not overwrite:
                raise refusal(f"{target} exists and is not this job's; --overwrite replaces it")
            yield Job(rows, output, journal, recipe, limit, find_model)
        except sqlite3.Error as error:
            raise OSError(f"{output.journal_path}: {error}") from error
