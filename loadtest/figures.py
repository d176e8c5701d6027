"""Percentiles and Markdown tables, for every report."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import median
from typing import Self

TIMES = "\N{MULTIPLICATION SIGN}"
DASH = "\N{EN DASH}"


@dataclass(frozen=True)
class Percentiles:
    count: int
    median: float
    p99: float
    max: float

    @classmethod
    def of(cls, values: Iterable[float | None]) -> Self | None:
        if not (known := sorted(value for value in values if value is not None)):
            return None
        return cls(len(known), median(known), known[math.ceil(0.99 * len(known)) - 1], known[-1])


def median_and_range(values: list[float], form: str = ",.1f") -> str:
    spread = f" ({min(values):{form}}{DASH}{max(values):{form}})" if len(values) > 1 else ""
    return f"{median(values):{form}}{spread}"


def cell(value: float | None, form: str, unit: str = "") -> str:
    return DASH if value is None else f"{value:{form}}{unit}"


def table(columns: str, rows: Iterable[list[str]]) -> str:
    head = columns.split("|")
    padded = (row + [""] * (len(head) - len(row)) for row in rows)
    lines = [head, ["---"] * len(head), *padded]
    return "\n".join(f"| {' | '.join(c.replace('|', '/') for c in line)} |" for line in lines)
