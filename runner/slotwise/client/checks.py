"""Refuses a caller's bad values as the runner would, with the name of the field."""

from collections.abc import AsyncIterable, Iterable, Mapping
from typing import Any, TypeVar

import msgspec

from slotwise_protocol.errors import SlotwiseError

T = TypeVar("T")

refusal = SlotwiseError.refusal


def builtin(value: Any) -> Any:
    """numpy's scalars and arrays as Python's, within lists and dicts too."""
    if isinstance(value, dict):
        return {builtin(key): builtin(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [builtin(each) for each in value]
    return value.tolist() if hasattr(value, "tolist") else value


def check_many(items: object, field: str) -> None:
    """Iterating a dict or a data frame gives its column names, which would pass for prompts."""
    kind = type(items)
    if isinstance(items, Mapping) or hasattr(kind, "columns") or hasattr(kind, "column_names"):
        cause = f"give one column, as in data['question'], not a whole {kind.__name__}"
        raise refusal(field, cause)
    if isinstance(items, str | bytes) or not isinstance(items, Iterable | AsyncIterable):
        raise refusal(field, f"give an iterable of {field}, not {kind.__name__}")


def _encodable(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"a value of type {type(value).__name__} is unsupported")
    return value.tolist()


def checked(value: object, kind: type[T], field: str) -> T:
    """Goes by way of bytes, which checks structs too, and finds what the wire cannot carry."""
    try:
        return msgspec.msgpack.decode(msgspec.msgpack.encode(value, enc_hook=_encodable), type=kind)
    except msgspec.ValidationError as error:
        named = SlotwiseError.invalid(error)
        raise (named if named.field else refusal(field, str(error))) from None
    except (TypeError, ValueError, OverflowError) as error:
        raise refusal(field, str(error)) from None
