"""Runs work on a lazy input, only as far ahead of its reader as keeps the runner full.

Invariants:
- Each item pulled is in one place: running, held behind an earlier one, ready, or read.
- Held results leave room for more work, so one slow item does not idle the runner.
- Ready results take up room, so a slow reader stops the input.

Its tasks are asyncio's own: a generator that yields its results could not hold a task group.
"""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Generic, TypeVar

from slotwise_protocol.errors import ErrorCode, SlotwiseError

Item = TypeVar("Item")
Result = TypeVar("Result")

# A queue that others have filled gives no sign when it has room.
_RETRY_S = 0.05


class PromptError(SlotwiseError):
    """The failure of one prompt among many."""

    position: int

    def __str__(self) -> str:
        return f"prompt {self.position}: {self.message}"


@dataclass
class Flight(Generic[Item, Result]):
    work: Callable[[Item, int], Awaitable[Result]]
    items: Iterable[Item] | AsyncIterable[Item]
    width: int
    max_held: int
    ordered: bool = True
    return_exceptions: bool = False

    _running: dict[int, asyncio.Task[None]] = field(default_factory=dict)
    _held: dict[int, Result | Exception] = field(default_factory=dict)
    _ready: deque[Result | Exception] = field(default_factory=deque)
    _released: int = 0
    _refused: int = 0
    _feeder: asyncio.Task[None] | None = None
    _changed: asyncio.Event = field(default_factory=asyncio.Event)

    async def results(self) -> AsyncGenerator[Result | PromptError]:
        try:
            while (result := await self.next()) is not None:
                yield result
        finally:
            self.close()

    async def next(self) -> Result | PromptError | None:
        """None at the end."""
        if not self._feeder:
            self._feeder = asyncio.create_task(self._feed())
            self._feeder.add_done_callback(self._notify)
        while not self._ready:
            if self._feeder.done() and not self._running:
                # An error of the input itself comes after every result before it.
                self._feeder.result()
                return None
            await self._changed.wait()
        result = self._ready.popleft()
        self._notify()
        if isinstance(result, Exception):
            if self.return_exceptions and isinstance(result, PromptError):
                return result
            raise result
        return result

    def close(self) -> None:
        for task in [self._feeder, *self._running.values()]:
            if task:
                task.cancel()
        self._running.clear()

    async def _feed(self) -> None:
        items = aiter(self.items) if isinstance(self.items, AsyncIterable) else _lifted(self.items)
        for position in count():
            while (
                self._refused
                or len(self._running) + len(self._ready) >= self.width
                or len(self._held) >= self.max_held
            ):
                await self._changed.wait()
            try:
                item = await anext(items)
            except StopAsyncIteration:
                return
            self._running[position] = asyncio.create_task(self._run(item, position))
            # Lets the task meet the queue's limits before more is pulled.
            await asyncio.sleep(0)

    async def _run(self, item: Item, position: int) -> None:
        result: Result | Exception
        try:
            result = await self._when_there_is_room(item, position)
        except Exception as error:
            result = _placed(error, position)
        del self._running[position]
        if isinstance(result, Exception) and not self.return_exceptions:
            # Nothing after it will be read.
            self.max_held = 0
        self._held[position if self.ordered else self._released] = result
        while self._released in self._held:
            self._ready.append(self._held.pop(self._released))
            self._released += 1
        self._notify()

    async def _when_there_is_room(self, item: Item, position: int) -> Result:
        while True:
            try:
                return await self.work(item, position)
            except SlotwiseError as error:
                if error.code != ErrorCode.QUEUE_FULL:
                    raise
            self._refused += 1
            with suppress(TimeoutError):
                async with asyncio.timeout(_RETRY_S):
                    await self._changed.wait()
            self._refused -= 1
            # The feeder wakes after this task has tried again.
            if not self._refused:
                self._notify()

    def _notify(self, *_: Any) -> None:
        self._changed.set()
        self._changed.clear()


async def _lifted(items: Iterable[Item]) -> AsyncGenerator[Item]:
    for item in items:
        yield item


def _placed(error: Exception, position: int) -> Exception:
    """A model that has gone is no prompt's fault, and ends the whole."""
    if not isinstance(error, SlotwiseError) or error.code == ErrorCode.UNAVAILABLE:
        return error
    placed = PromptError(error.code, error.message, error.field)
    placed.position = position
    return placed
