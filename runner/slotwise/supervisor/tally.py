"""Sums of runners' statistics."""

from collections.abc import Sequence

from slotwise_protocol.messages import Stats

_FIELDS = Stats.__struct_fields__
_TOTALS = _FIELDS[_FIELDS.index("steps") :]
_COUNTS = [name for name in _FIELDS if name not in ("call_s", "waiting_for")]


def added(parts: Sequence[Stats]) -> Stats:
    return Stats(
        call_s=max(part.call_s for part in parts),
        waiting_for=max(parts, key=lambda part: part.waiting).waiting_for,
        **{name: sum(getattr(part, name) for part in parts) for name in _COUNTS},
    )


def totals_of(stats: Stats) -> Stats:
    """What is left of a runner that has gone."""
    return Stats(**{name: getattr(stats, name) for name in _TOTALS})
