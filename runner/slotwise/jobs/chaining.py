"""Rows that are the output of an earlier job."""

from collections.abc import Collection

import msgspec
from msgspec import Raw

from slotwise.data.rows import Row

FIELDS = ("choice", "reasoning", "tool_calls", "finish_reason", "usage", "error")
_PASSED_ON = "failed in an earlier job: "
_REASON = "finish_reason"
_OUTCOME = [_REASON, "usage", "error"]
_NOT_WHOLE = {b'"length"': "was cut off", b'"repetition"': "looped"}


def earlier_error(row: Row) -> str | None:
    if not all(name in row.columns for name in _OUTCOME):
        return None
    try:
        error = msgspec.json.decode(row.columns["error"], type=str | None) or ""
    except msgspec.DecodeError:
        return None
    where, _, cause = error.partition(": ")
    return _PASSED_ON + cause.removeprefix(_PASSED_ON) if where.startswith("row ") else None


def earlier_cut(row: Row) -> str | None:
    """Says so if an earlier job's answer in this row is not whole, though the row did not fail."""
    for name, reason in row.columns.items():
        is_ours = name.endswith(_REASON) and name.replace(_REASON, "error") in row.columns
        if is_ours and (what := _NOT_WHOLE.get(bytes(reason))):
            return f"{_PASSED_ON}its answer {what}. To use that as it is, drop `{name}`"
    return None


def own_columns(row: Row, taken: Collection[str]) -> dict[str, Raw]:
    """Renames the columns whose names are taken: `usage` after `draft` becomes `draft_usage`."""
    names = list(row.columns)
    taken = {name.lower() for name in taken}  # duckdb and Parquet's readers ignore case
    used = {name.lower() for name in names} | taken
    prefix = "input"
    if "finish_reason" in names[1:]:
        at = names.index("finish_reason")
        if names[at : at + len(_OUTCOME)] == _OUTCOME and names[at - 1].lower() not in taken:
            prefix = names[at - 1]
    own = {}
    for name, value in row.columns.items():
        if name.lower() in taken:
            while name.lower() in used:
                name = f"{prefix}_{name}"
            used.add(name.lower())
        own[name] = value
    return own
