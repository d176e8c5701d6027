"""Keeps a bounded number of rows at the model, and hands over each as it ends, in any order."""

from collections.abc import Callable, Iterable

import anyio
import anyio.lowlevel
import msgspec

from slotwise.client import Model
from slotwise.jobs.prompts import Prompter, RowPrompt
from slotwise.jobs.recipe import Recipe
from slotwise.jobs.results import Result, answered, failed
from slotwise.jobs.rows import Row, RowError
from slotwise_protocol.errors import ErrorCode, SlotwiseError

MAX_ROWS = 512  # twice the most slots, so that a freed slot finds a row waiting
MAX_BYTES = 96 << 20  # well under the supervisor's own limit
_PROMPT_WEIGHT = 12  # a prompt is also held as lists of token ids

# Any other error is not the row's doing: it stops the job, and the row runs again on resuming.
_ROW_FAULTS = {
    ErrorCode.INVALID_REQUEST,
    ErrorCode.CONTEXT_LENGTH_EXCEEDED,
    ErrorCode.TEMPLATE_ERROR,
    ErrorCode.DECODE_FAILED,
    ErrorCode.INTERNAL_ERROR,
    ErrorCode.RUNNER_DIED,
}


class Flight:
    def __init__(
        self, model: Model, recipe: Recipe, max_queue: int, finish: Callable[[Result], None]
    ) -> None:
        self._model = model
        self._recipe = recipe
        self._prompter = Prompter(recipe)
        self._finish = finish
        self._max_rows = max(1, min(MAX_ROWS, max_queue // recipe.options.n))
        self._rows = self._bytes = 0
        self._landed = anyio.Event()

    async def run(self, rows: Iterable[Row], attempt: int = 0) -> None:
        async with anyio.create_task_group() as tasks:
            for row in rows:
                await anyio.lowlevel.checkpoint()
                try:
                    prompt = self._prompter(row)
                except RowError as error:
                    self._finish(failed(self._recipe, row, attempt, error))
                    continue
                size = self._size(row, prompt)
                while self._rows >= self._max_rows or (
                    self._rows and self._bytes + size > MAX_BYTES
                ):
                    self._landed = anyio.Event()
                    await self._landed.wait()
                self._rows += 1
                self._bytes += size
                tasks.start_soon(self._ask, row, attempt, prompt, size)

    def _size(self, row: Row, prompt: RowPrompt) -> int:
        """No less than the supervisor counts, which is the request once for each choice."""
        options = self._recipe.options
        request = len(msgspec.msgpack.encode((prompt, options)))
        return len(row.source) + request * max(_PROMPT_WEIGHT, options.n)

    async def _ask(self, row: Row, attempt: int, prompt: RowPrompt, size: int) -> None:
        options = self._recipe.options_for(row.position, attempt)
        try:
            answer = await self._model.generate(prompt, **options)
        except SlotwiseError as error:
            if error.code not in _ROW_FAULTS:
                raise
            result = failed(self._recipe, row, attempt, RowError(error.code.value, error.message))
        else:
            result = answered(self._recipe, row, attempt, answer)
        self._finish(result)
        self._rows -= 1
        self._bytes -= size
        self._landed.set()
