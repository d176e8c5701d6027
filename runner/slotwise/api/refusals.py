"""Refusals that name a field as its caller wrote it."""

import re
from collections.abc import Mapping

from slotwise_protocol.errors import SlotwiseError

refusal = SlotwiseError.refusal


def lacking(field: str) -> SlotwiseError:
    return refusal(field, "not supported, and ignoring it would change the answer")


def renamed(error: SlotwiseError, spellings: Mapping[str, str]) -> SlotwiseError:
    """`spellings` maps the wire's names to the caller's."""
    root = re.split(r"[.\[]", error.field or "")[0]
    if not (field := spellings.get(root)):
        return error
    label, _, cause = error.message.partition(": ")
    message = f"{field}: {cause}" if label in (root, error.field) else error.message
    return SlotwiseError(error.code, message, field)
