"""Gathers events into a frame. The events of one request keep their order."""

from collections.abc import Callable

from slotwise_protocol.messages import Advanced, Event, Reply, Stats

Send = Callable[[list[Event]], None]


class Outbox:
    def __init__(self, send: Send) -> None:
        self._send = send
        self._events: list[Event] = []
        self._rows: Advanced | None = None
        # The requests that have an event after `_rows`, and so can have no more rows in it.
        self._after_rows: set[int] = set()

    def add(self, *replies: Reply) -> None:
        self._events += replies
        self._after_rows.update([reply.id for reply in replies])

    def add_token(self, request_id: int, choice: int, token: int, text: str) -> None:
        rows = self._rows
        if rows is None or request_id in self._after_rows:
            self._rows = rows = Advanced([], [], [], [])
            self._events.append(rows)
            self._after_rows.clear()
        rows.ids.append(request_id)
        rows.choices.append(choice)
        rows.tokens.append(token)
        rows.texts.append(text)

    def lead_with(self, stats: Stats) -> None:
        self._events.insert(0, stats)

    def flush(self) -> None:
        if self._events:
            self._send(self._events)
            self._events, self._rows = [], None
            self._after_rows.clear()
