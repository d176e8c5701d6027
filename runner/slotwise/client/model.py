"""A loaded model, for async code."""

from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager, closing
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Unpack, overload

import anyio

from slotwise.client.answer import Answer, T
from slotwise.client.asking import Asking, Prompts, Schema, Stream
from slotwise.client.checks import checked
from slotwise.client.flight import PromptError
from slotwise.client.keywords import EmbedKeywords, Keywords, PromptKeywords
from slotwise.client.prompts import Prompter, PromptLike
from slotwise.settings import Settings
from slotwise.supervisor.local import provision_locally
from slotwise.supervisor.supervisor import Provisioner, Supervisor
from slotwise_protocol.messages import Ready, Stats
from slotwise_protocol.request import Tokens

if TYPE_CHECKING:
    from slotwise.client.vectors import Vectors


class Status:
    def __init__(self, supervisor: Supervisor) -> None:
        self.supervisor = supervisor

    @property
    def info(self) -> Ready:
        """Of the latest runner, whose pool may be smaller after it ran out of memory."""
        assert self.supervisor.info
        return self.supervisor.info

    @property
    def replicas(self) -> int:
        return len(self.supervisor.runners)

    @property
    def stats(self) -> Stats:
        return self.supervisor.stats

    @property
    def restarts(self) -> int:
        return self.supervisor.restarts

    @property
    def pid(self) -> int | None:
        """The first runner's process id. There is none between two runners."""
        return self.supervisor.pid


class Model(Status):
    async def generate(
        self, prompt: PromptLike, *, schema: Schema[T] = None, **keywords: Unpack[Keywords]
    ) -> Answer[T]:
        return await Asking(self.supervisor, self.info, schema, keywords).generate(prompt)

    @asynccontextmanager
    async def stream(
        self, prompt: PromptLike, *, schema: Schema[T] = None, **keywords: Unpack[Keywords]
    ) -> AsyncIterator[Stream[T]]:
        """Yields a stream of deltas. Leaving the block cancels the request."""
        asking = Asking(self.supervisor, self.info, schema, keywords)
        with closing(await asking.stream(prompt)) as stream:
            yield stream

    @overload
    def map(
        self,
        prompts: Prompts,
        *,
        schema: Schema[T] = None,
        ordered: bool = True,
        return_exceptions: Literal[False] = False,
        **keywords: Unpack[Keywords],
    ) -> AsyncGenerator[Answer[T]]: ...

    @overload
    def map(
        self,
        prompts: Prompts,
        *,
        schema: Schema[T] = None,
        ordered: bool = True,
        return_exceptions: bool,
        **keywords: Unpack[Keywords],
    ) -> AsyncGenerator[Answer[T] | PromptError]: ...

    def map(
        self,
        prompts: Prompts,
        *,
        schema: Schema[T] = None,
        ordered: bool = True,
        return_exceptions: bool = False,
        **keywords: Unpack[Keywords],
    ) -> AsyncGenerator[Answer[T] | PromptError]:
        """Answers each prompt, reading them lazily. Closing or dropping it cancels the rest."""
        asking = Asking(self.supervisor, self.info, schema, keywords)
        return asking.map(prompts, ordered, return_exceptions).results()

    async def embed(
        self, texts: str | Iterable[str], **keywords: Unpack[EmbedKeywords]
    ) -> "Vectors":
        """A row for each text, or one vector for one text."""
        # Imported here: numpy would weigh on every process that only makes text.
        from slotwise.client.vectors import embed

        return await embed(self.supervisor, texts, **keywords)

    async def tokenize(self, prompt: PromptLike, **keywords: Unpack[PromptKeywords]) -> list[int]:
        """The ids that `generate` would run, chat template included."""
        prompter = Prompter(bool(self.info.chat_template), **keywords)
        return await self.supervisor.tokenize(prompter(prompt))

    async def detokenize(self, ids: Sequence[int]) -> str:
        return await self.supervisor.detokenize(checked(Tokens(list(ids)), Tokens, "ids").ids)


@asynccontextmanager
async def running(
    path: Path, settings: Settings, provisioner: Provisioner = provision_locally
) -> AsyncIterator[Model]:
    """Loads a model in a process of its own, which ends with the block."""
    supervisor = Supervisor(path, settings)
    try:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(supervisor.run, provisioner)
            await supervisor.loaded()
            yield Model(supervisor)
            tasks.cancel_scope.cancel()
    except BaseExceptionGroup as group:
        # The task group is our own affair: callers get their exception as they raised it.
        if len(group.exceptions) > 1:
            raise
        error = group.exceptions[0]
    else:
        return
    raise error
