"""Run GGUF models for hundreds of requests at once."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from slotwise.client import Model, open
    from slotwise.supervisor.answer import Answer
    from slotwise_protocol.errors import ErrorCode, SlotwiseError

__all__ = ["Answer", "ErrorCode", "Model", "SlotwiseError", "open"]

_HOMES = {
    "Answer": "slotwise.supervisor.answer",
    "ErrorCode": "slotwise_protocol.errors",
    "Model": "slotwise.client",
    "SlotwiseError": "slotwise_protocol.errors",
    "open": "slotwise.client",
}


def __getattr__(name: str) -> object:
    # Imported on first use: the runner and `--help` pass through this module too.
    if name not in _HOMES:
        raise AttributeError(f"module 'slotwise' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
