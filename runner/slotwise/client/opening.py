"""From a model's name to a loaded model, in each of the ways to hold one."""

import os
from contextlib import AsyncExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import anyio

from slotwise.client.blocking import BlockingModel
from slotwise.client.host import Host
from slotwise.client.keywords import SettingsKeywords
from slotwise.client.model import Model, running
from slotwise.models.progress import progress_lines
from slotwise.models.resolve import resolve
from slotwise.settings import Settings

ModelName = str | os.PathLike[str]


def load(model: ModelName, **settings: Unpack[SettingsKeywords]) -> BlockingModel:
    """A model that stays until it is closed or dropped, or the interpreter exits."""
    checked = Settings.checked(**settings)
    return BlockingModel(Host(resolve(os.fspath(model), progress_lines()), checked))


def open(model: ModelName, **settings: Unpack[SettingsKeywords]) -> "Opening":
    """A model for a `with` block, whose methods block, or for an `async with` block."""
    return Opening(model, settings)


class Opening:
    def __init__(self, model: ModelName, settings: SettingsKeywords) -> None:
        self._name = model
        self._settings = settings

    def __enter__(self) -> BlockingModel:
        self._model = load(self._name, **self._settings)
        return self._model

    def __exit__(self, *_: object) -> None:
        self._model.close()

    async def __aenter__(self) -> Model:
        settings = Settings.checked(**self._settings)
        path = await anyio.to_thread.run_sync(
            _fetch_until_cancelled, self._name, abandon_on_cancel=True
        )
        self._stack = AsyncExitStack()
        return await self._stack.enter_async_context(running(path, settings))

    async def __aexit__(self, *error: Any) -> None:
        await self._stack.__aexit__(*error)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> object:
            raise AttributeError(
                f"no {name!r}: slotwise.open needs a with block; see slotwise.load"
            )


def _fetch_until_cancelled(model: ModelName) -> Path:
    show = progress_lines()

    def progress(what: str, done_bytes: int, total_bytes: int) -> None:
        anyio.from_thread.check_cancelled()
        show(what, done_bytes, total_bytes)

    return resolve(os.fspath(model), progress)
