"""Refuses a caller's bad values as the runner would, with the name of the field."""

from typing import TypeVar

import msgspec

from slotwise_protocol.errors import ErrorCode, SlotwiseError

T = TypeVar("T")


def refusal(field: str, cause: str) -> SlotwiseError:
    return SlotwiseError(ErrorCode.INVALID_REQUEST, f"{field}: {cause}", field)


def checked(value: object, kind: type[T], field: str) -> T:
    """Goes by way of bytes, which checks structs too, and finds what the wire cannot carry."""
    try:
        return msgspec.msgpack.decode(msgspec.msgpack.encode(value), type=kind)
    except msgspec.ValidationError as error:
        named = SlotwiseError.invalid(error)
        raise (named if named.field else refusal(field, str(error))) from None
    except (TypeError, ValueError, OverflowError) as error:
        raise refusal(field, str(error)) from None
