"""The models on disk, looked up and checked off the event loop, once for a burst of requests."""

import asyncio
from collections.abc import Callable, Hashable
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar

from slotwise.api.facts import Facts
from slotwise.models import installed
from slotwise.models.fingerprint import fingerprint, stamps
from slotwise.models.header import check_model
from slotwise.models.installed import Installed
from slotwise.models.shards import shard_paths
from slotwise_protocol.errors import ErrorCode, Problem, SlotwiseError

T = TypeVar("T")

# How long a change to a model on disk may go unnoticed.
FRESH_S = 1.0


class Catalog:
    def __init__(self) -> None:
        # Reading is Python's work, so more threads would only take the GIL from the loop.
        self._thread = ThreadPoolExecutor(1)
        # A new model is read whole. The requests for other models must not wait behind that.
        self._readers = ThreadPoolExecutor(4)
        self._reads: dict[Hashable, tuple[asyncio.Future[Any], asyncio.Lock]] = {}
        self._facts: dict[Hashable, Facts] = {}
        self._fingerprints: dict[Hashable, str] = {}

    async def find(self, name: str) -> Installed | None:
        """Raises BAD_MODEL for a model that is there but cut off, or no model at all."""
        if model := await self._read(name, lambda: installed.find(name)):
            await self.facts(model)
        return model

    async def identified(self, model: Installed) -> Installed:
        """With its fingerprint, which is needed to run it."""
        key = "fingerprint", model.path, model.size_bytes, model.modified
        found = await self._read(key, lambda: self._fingerprint(model), self._readers)
        return replace(model, fingerprint=found)

    async def facts(self, model: Installed) -> Facts:
        key = model.digest, model.size_bytes, model.modified
        if key not in self._facts:
            self._facts[key] = await self._read(key, lambda: _checked_facts(model))
        return self._facts[key]

    def forget(self) -> None:
        """For when the disk is known to have changed."""
        self._reads.clear()

    def _fingerprint(self, model: Installed) -> str:
        try:
            if (key := stamps(shard_paths(model.path))) not in self._fingerprints:
                self._fingerprints[key] = fingerprint(model.path)
        except (OSError, SlotwiseError):
            _checked_facts(model)  # it says what is wrong with the files
            raise
        return self._fingerprints[key]

    async def _read(self, key: Hashable, read: Callable[[], T], pool: Executor | None = None) -> T:
        if key not in self._reads:
            pool = pool or self._thread
            begun = asyncio.get_running_loop().run_in_executor(pool, _caught, read)
            begun.add_done_callback(lambda done: self._expire(key, done))
            self._reads[key] = begun, asyncio.Lock()
        reading, line = self._reads[key]
        # Those who waited go on one to a turn of the loop: all at once, they would hold it up.
        async with line:
            # A client that leaves must not cancel the read for the others.
            result: T | Problem = await asyncio.shield(reading)
        if isinstance(result, Problem):
            raise SlotwiseError.of(result)
        return result

    def _expire(self, key: Hashable, reading: asyncio.Future[Any]) -> None:
        if reading.exception() or reading.result() is None:
            # A name that was missing may be pulled, and asked for again at once.
            self._reads.pop(key, None)
        else:
            reading.get_loop().call_later(FRESH_S, self._reads.pop, key, None)


def _caught(read: Callable[[], T]) -> T | Problem:
    try:
        return read()
    except SlotwiseError as error:
        return error.problem


def _checked_facts(model: Installed) -> Facts:
    try:
        return Facts.of(check_model(model.path))
    except SlotwiseError as error:
        # A blob's path tells a client nothing.
        message = error.message.replace(str(model.path), model.name)
        raise SlotwiseError(ErrorCode.BAD_MODEL, message, "model") from None
