"""Lengths of time as Ollama takes them: seconds, or Go's "1h30m"."""

import math
import re

_UNITS_S = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_NUMBER = r"\d{1,20}(?:\.\d{0,20})?|\.\d{1,20}"
_PART = re.compile(rf"({_NUMBER})({'|'.join(_UNITS_S)})")
_DURATION = re.compile(rf"[+-]?(?:(?P<bare>{_NUMBER})|(?:{_PART.pattern}){{1,8}})")
# Go's longest duration, about 292 years.
FOREVER_S = 2**63 / 1e9


def seconds(duration: float | str) -> float:
    """A negative duration is for ever, which is infinity here."""
    if isinstance(duration, str):
        if not (match := _DURATION.fullmatch(duration)):
            raise ValueError("expected seconds, or a duration such as 90s, 5m or 1h30m")
        parts = (float(number) * _UNITS_S[unit] for number, unit in _PART.findall(duration))
        duration = float(match["bare"] or sum(parts)) * (-1 if duration[0] == "-" else 1)
    return abs(duration) if 0 <= duration < FOREVER_S else math.inf
