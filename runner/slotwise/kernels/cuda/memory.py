"""The memory that a program names. It is given addresses only when the program is loaded."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from slotwise.kernels.cuda.device import ALIGNMENT
from slotwise.placement.sizing import round_up

# Gives the numbers of one of the model's tensors, by its name.
ReadFloats = Callable[[str], NDArray[np.float32]]
# What a buffer has a row for. An output is a token whose logits are wanted.
Unit = Literal["token", "output", "cell", "slot"]


@dataclass(frozen=True, eq=False)
class Buffer:
    unit: Unit
    dtype: type[np.generic]
    shape: tuple[int, ...]

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


@dataclass(frozen=True, eq=False)
class Constant:
    """Floats that are the same for every token."""

    size: int
    make: Callable[[ReadFloats], NDArray[Any]]


@dataclass(frozen=True)
class Field:
    """A number for each token or output, which the host sends with the batch."""

    name: str


Memory = Buffer | Constant | Field


def lay_out(
    uses: Sequence[Iterable[Buffer]], rows: dict[Unit, int]
) -> tuple[dict[Buffer, int], int]:
    """Packs buffers into one arena, where those that are never needed together may overlap.

    `uses` has the buffers of each step. Returns their offsets, and the arena's size.
    """
    last = {buffer: index for index, step in enumerate(uses) for buffer in step}
    offsets: dict[Buffer, int] = {}
    live: dict[Buffer, range] = {}
    end = 0
    for index, step in enumerate(uses):
        for buffer in step:
            if buffer in offsets or buffer.unit not in rows:
                continue
            start, size = 0, round_up(rows[buffer.unit] * buffer.row_bytes, ALIGNMENT)
            for taken in sorted(live.values(), key=lambda span: span.start):
                if start + size <= taken.start:
                    break
                start = taken.stop
            offsets[buffer], live[buffer] = start, range(start, start + size)
            end = max(end, start + size)
        live = {buffer: span for buffer, span in live.items() if last[buffer] > index}
    return offsets, end
