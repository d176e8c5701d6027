"""What the dispatcher last saw of each batch, so that watching them takes no disk."""

import heapq
from collections.abc import Iterable
from typing import Literal

from slotwise.api.batches.records import Batch

# `elsewhere` is with another server, and `no_model` names models that this one does not have.
Standing = Literal["running", "queued", "paused", "elsewhere", "no_model", "ended"]

_MAX_ENDED = 4


class Board:
    def __init__(self) -> None:
        self.unfinished: dict[str, tuple[Batch, Standing]] = {}
        self._ended: dict[str, Batch] = {}

    def note(self, batch: Batch, standing: Standing) -> None:
        if batch.live:
            self.unfinished[batch.id] = batch, standing
            return
        self.unfinished.pop(batch.id, None)
        self._ended[batch.id] = batch
        if len(self._ended) > _MAX_ENDED:
            del self._ended[next(iter(self._ended))]

    def keep_only(self, ids: Iterable[str]) -> None:
        """Forgets those that another server has finished."""
        self.unfinished = {id: self.unfinished[id] for id in ids if id in self.unfinished}

    def listed(self, most: int) -> list[tuple[Batch, Standing]]:
        """The running ones and the oldest others, `most` in all. Then those that ended last."""
        entries = self.unfinished.values()
        first = heapq.nsmallest(most, entries, key=lambda e: (e[1] != "running", e[0].id))
        return [*first, *((batch, "ended") for batch in reversed(self._ended.values()))]
