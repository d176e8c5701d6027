"""Rewrites a JSON Schema so that all that llguidance generates from it is valid, or refuses it."""

from slotwise.text.schema.faults import drop_faults
from slotwise.text.schema.limits import MAX_BYTES, parsed
from slotwise.text.schema.narrowing import close_if_bare, narrow
from slotwise.text.schema.pattern import as_full_match
from slotwise.text.schema.strings import CLOCK, DATE
from slotwise.text.schema.tree import (
    Schema,
    Unenforceable,
    assertions,
    checking_types,
    references,
    target_of,
)
from slotwise.text.schema.values import has_few_numbers, is_unbounded

__all__ = [
    "CLOCK",
    "DATE",
    "MAX_BYTES",
    "Schema",
    "Unenforceable",
    "as_full_match",
    "assertions",
    "checking_types",
    "close_if_bare",
    "drop_faults",
    "has_few_numbers",
    "is_unbounded",
    "narrow",
    "parsed",
    "references",
    "target_of",
]
