"""Rewrites a JSON Schema so that all that llguidance generates from it is valid, or refuses it."""

from slotwise.text.schema.faults import drop_faults
from slotwise.text.schema.limits import MAX_BYTES, parsed
from slotwise.text.schema.narrowing import close_if_bare, narrow
from slotwise.text.schema.strings import CLOCK, DATE
from slotwise.text.schema.tree import Schema, Unenforceable, checking_types
from slotwise.text.schema.values import has_few_numbers

__all__ = [
    "CLOCK",
    "DATE",
    "MAX_BYTES",
    "Schema",
    "Unenforceable",
    "checking_types",
    "close_if_bare",
    "drop_faults",
    "has_few_numbers",
    "narrow",
    "parsed",
]
