"""slotwise from Python: `async with slotwise.open(MODEL) as model`."""

import os
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any

import anyio
import msgspec

from slotwise.models.resolve import resolve
from slotwise.settings import Settings
from slotwise.supervisor.answer import Answer
from slotwise.supervisor.stream import Stream
from slotwise.supervisor.supervisor import Supervisor
from slotwise_protocol.errors import SlotwiseError
from slotwise_protocol.messages import Ready, Stats
from slotwise_protocol.request import Chat, Message, Options, Prompt, Text

PromptLike = str | Sequence[Mapping[str, Any]] | Prompt


class Model:
    def __init__(self, supervisor: Supervisor, info: Ready) -> None:
        self.info = info
        self.supervisor = self._supervisor = supervisor

    @property
    def stats(self) -> Stats:
        return self.supervisor.stats

    @property
    def restarts(self) -> int:
        return self.supervisor.restarts

    @property
    def pid(self) -> int | None:
        """The runner's process id. There is none between two runners."""
        return self.supervisor.pid

    async def generate(self, prompt: PromptLike, **options: Any) -> Answer:
        with self.supervisor.submit(self._prompt(prompt), Options.checked(**options)) as stream:
            return await stream.answer()

    @asynccontextmanager
    async def stream(self, prompt: PromptLike, **options: Any) -> AsyncIterator[Stream]:
        """Yields a stream of deltas. Leaving the block cancels the request."""
        checked = Options.checked(**options)
        with self.supervisor.submit(self._prompt(prompt), checked, streamed=True) as stream:
            yield stream

    async def tokenize(self, prompt: PromptLike) -> list[int]:
        """The ids that `generate` would run, chat template included."""
        return await self.supervisor.tokenize(self._prompt(prompt))

    async def detokenize(self, ids: Sequence[int]) -> str:
        return await self.supervisor.detokenize(list(ids))

    def _prompt(self, prompt: PromptLike) -> Prompt:
        if isinstance(prompt, Prompt):
            return prompt
        if isinstance(prompt, str):
            return Chat([Message("user", prompt)]) if self.info.chat_template else Text(prompt)
        try:
            return msgspec.convert({"messages": prompt}, Chat)
        except msgspec.ValidationError as error:
            raise SlotwiseError.invalid(error) from None


@asynccontextmanager
async def open(model: str | os.PathLike[str], **settings: Any) -> AsyncIterator[Model]:
    """Loads a model in a process of its own, which ends with the block."""
    checked = Settings.checked(**settings)
    path = await anyio.to_thread.run_sync(resolve, os.fspath(model), abandon_on_cancel=True)
    supervisor = Supervisor(path, checked)
    try:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(supervisor.run)
            yield Model(supervisor, await supervisor.loaded())
            tasks.cancel_scope.cancel()
    except BaseExceptionGroup as group:
        # The task group is our own affair: callers get their exception as they raised it.
        if len(group.exceptions) > 1:
            raise
        error = group.exceptions[0]
    else:
        return
    raise error
