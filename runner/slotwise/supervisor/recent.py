"""The last so many numbers of a series.

They lie in one array. As objects, those from a burst would each pin a megabyte of Python's heap.
"""

from array import array
from collections.abc import Iterator


class Recent:
    def __init__(self, most: int) -> None:
        self._most = most
        self._values = array("d")

    def __len__(self) -> int:
        return len(self._values)

    def __iter__(self) -> Iterator[float]:
        return iter(self._values)

    def append(self, value: float) -> None:
        self._values.append(value)
        del self._values[: -self._most]
