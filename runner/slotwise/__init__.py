"""Run GGUF models for hundreds of requests at once."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from slotwise.client import (
        Answer,
        AnswerError,
        BlockingModel,
        Choice,
        Model,
        PromptError,
        load,
        open,
    )
    from slotwise_protocol.errors import ErrorCode, SlotwiseError

__all__ = [
    "Answer",
    "AnswerError",
    "BlockingModel",
    "Choice",
    "ErrorCode",
    "Model",
    "PromptError",
    "SlotwiseError",
    "load",
    "open",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        # Imported on first use: the runner and `--help` pass through this module too.
        if name not in __all__:
            raise AttributeError(f"module 'slotwise' has no attribute {name!r}")
        shared = name in ("ErrorCode", "SlotwiseError")
        home = import_module("slotwise_protocol.errors" if shared else "slotwise.client")
        return getattr(home, name)

    def __dir__() -> list[str]:
        return __all__
