"""One HTTP request's calls to its model, which are counted for the log and the metrics."""

import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from slotwise.api.metrics import Metrics, Timeline
from slotwise.models.installed import Installed
from slotwise.request.defaults import ModelDefaults
from slotwise.request.vectors import embed_fields
from slotwise.supervisor.supervisor import RequestStream, Supervisor
from slotwise_protocol.errors import ErrorCode, SlotwiseError
from slotwise_protocol.messages import Embedded, Ready
from slotwise_protocol.request import Options, Prompt, Text, Tokens

_PATCHED_BY_OLLAMA = (
    "Many models in Ollama's store load only in Ollama. "
    "Get this one as a GGUF from Hugging Face, with `slotwise pull ORG/REPO`"
)


@dataclass(frozen=True)
class ModelClient:
    model: Installed
    # Called for each question, as a model may be unloaded between two.
    supervisor: Callable[[], Supervisor]
    metrics: Metrics | None = None
    # Takes prompt tokens and output tokens.
    on_usage: Callable[[int, int], None] = lambda *_: None
    # One for each prompt so far.
    streams: list[RequestStream] = field(default_factory=list)
    # In place of the model's present ones.
    job_defaults: ModelDefaults | None = None

    @cached_property
    def defaults(self) -> ModelDefaults:
        return self.job_defaults or ModelDefaults.of(self.model)

    @contextmanager
    def generate(self, prompt: Prompt, options: Options, streamed: bool) -> Iterator[RequestStream]:
        """Submits a request. Leaving the block cancels it, as when the client has gone."""
        with self._asking() as supervisor:
            scores = self.streams[0].score_count if self.streams else None
            stream = supervisor.submit(prompt, options, streamed, score_count=scores)
            self.streams.append(stream)
            try:
                with stream:
                    yield stream
            finally:
                self._record(stream, len(stream.prompt), stream.completion_tokens)

    async def embed(self, inputs: Mapping[str, Text | Tokens], options: Options) -> list[Embedded]:
        """`inputs` holds each under the name that its caller knows it by."""
        fields = embed_fields(options)
        return await self._vectors(
            lambda supervisor: supervisor.embed(inputs.values(), **fields), "input", list(inputs)
        )

    async def rerank(self, query: str, documents: list[str], **fields: Any) -> list[Embedded]:
        """`fields` are those of `Rerank`."""
        names = [f"documents[{index}]" for index in range(len(documents))]
        return await self._vectors(
            lambda supervisor: supervisor.rerank(query, documents, **fields), "documents", names
        )

    async def _vectors(
        self, ask: Callable[[Supervisor], Awaitable[list[Embedded]]], field: str, names: list[str]
    ) -> list[Embedded]:
        timeline, replies = Timeline(time.monotonic()), []
        timeline.error = SlotwiseError(ErrorCode.CANCELLED, "the request was cancelled")
        try:
            with self._asking() as supervisor:
                replies = await ask(supervisor)
            timeline.error = None
            return replies
        except SlotwiseError as error:
            timeline.error = error
            raise _naming_input(error, names).respelled({"inputs": field}) from None
        finally:
            timeline.ended_at = time.monotonic()
            self._record(timeline, sum(reply.prompt_tokens for reply in replies), 0)

    async def loaded(self) -> Ready:
        with self._asking() as supervisor:
            return await supervisor.loaded()

    async def tokenize(self, prompt: Prompt, add_special: bool = True) -> list[int]:
        with self._asking() as supervisor:
            return await supervisor.tokenize(prompt, add_special)

    async def detokenize(self, ids: list[int], field: str) -> str:
        try:
            with self._asking() as supervisor:
                return await supervisor.detokenize(ids)
        except SlotwiseError as error:
            raise error.respelled({"ids": field}) from None

    @contextmanager
    def _asking(self) -> Iterator[Supervisor]:
        try:
            yield self.supervisor()
        except SlotwiseError as error:
            unloadable = error.code in (ErrorCode.BAD_MODEL, ErrorCode.LOAD_FAILED)
            if not unloadable or error.field or self.model.source != "ollama":
                raise
            cause = error.message.replace(self.model.path.name, self.model.name).rstrip(".")
            raise SlotwiseError(error.code, f"{cause}. {_PATCHED_BY_OLLAMA}", "model") from None

    def _record(
        self, timeline: Timeline | RequestStream, prompt_tokens: int, output_tokens: int
    ) -> None:
        if self.metrics:
            self.metrics.observe(self.model.name, timeline)
        self.on_usage(prompt_tokens, output_tokens)


def _naming_input(error: SlotwiseError, names: list[str]) -> SlotwiseError:
    root, _, index = (error.field or "").partition("[")
    if root != "input":
        return error
    named = error.renamed(names[int(index.removesuffix("]"))])
    if not named.cause and named.field != "input":
        # Ollama's errors have no place for a field but their text.
        named.message += f" The input is {named.field}."
    return named
