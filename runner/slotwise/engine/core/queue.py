"""A queue in order of rank, for the work that holds no cells: intake's, and inputs to embed."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class RankedQueue(Generic[T]):
    def __init__(self) -> None:
        self._order: list[tuple[int, int]] = []
        self._entries: dict[int, tuple[int, T]] = {}

    def __len__(self) -> int:
        return len(self._order)

    def __iter__(self) -> Iterator[T]:
        return (self._entries[request_id][1] for _, request_id in self._order)

    def add(self, request_id: int, rank: int, item: T) -> None:
        self._entries[request_id] = rank, item
        insort(self._order, (rank, request_id))

    def pop(self, request_id: int) -> T | None:
        if request_id not in self._entries:
            return None
        rank, item = self._entries.pop(request_id)
        del self._order[bisect_left(self._order, (rank, request_id))]
        return item
