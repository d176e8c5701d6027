"""Turns token bytes into text that is safe to stream."""

from bisect import bisect_left
from codecs import utf_8_decode
from collections.abc import Sequence

# A control token is held as one lone surrogate, which no decoded text has.
_MARKS = range(0xD800, 0xE000)


class Holdback:
    """Holds back an unfinished character, and any text that may yet become a stop string."""

    __slots__ = (
        "_begun",
        "_given",
        "_held",
        "_initials",
        "_marked",
        "_marks",
        "_stops",
        "stop_string",
        "stopped",
    )

    def __init__(self, stop: Sequence[str]) -> None:
        self.stopped = False
        # The one that was met.
        self.stop_string: str | None = None
        # The stop strings as given, and with a mark in place of each control token seen so far.
        self._given = self._marked = stop
        self._marks: dict[str, str] = {}
        self._stops = sorted(stop)
        self._initials = {string[0] for string in stop}
        # The bytes of an unfinished character.
        self._begun = b""
        self._held = ""

    @property
    def is_in_character(self) -> bool:
        return bool(self._begun)

    @property
    def is_empty(self) -> bool:
        return not (self._begun or self._held)

    def push(self, piece: bytes) -> str:
        """Returns the text that is now safe. Nothing follows a stop string."""
        if self.stopped:
            return ""
        piece = self._begun + piece
        new, used = utf_8_decode(piece, "replace", False)
        self._begun = piece[used:]
        if not new or not self._initials or (not self._held and self._initials.isdisjoint(new)):
            return new
        return self._unmarked(self._extend(new))

    def is_sought(self, control: bytes) -> bool:
        """Whether a stop string spells this control token."""
        text = control.decode(errors="replace")
        return bool(text) and any(text in stop for stop in self._given)

    def push_control(self, control: bytes) -> str:
        """A control token may be part of a stop string, but is never part of the text."""
        if self.stopped or not self.is_sought(control):
            return ""
        text = control.decode(errors="replace")
        if text not in self._marks:
            mark = self._marks[text] = chr(_MARKS[len(self._marks) % len(_MARKS)])
            self._marked = [stop.replace(text, mark) for stop in self._marked]
            self._stops = sorted({*self._given, *self._marked})
        return self._unmarked(self._extend(self._marks[text]))

    def flush(self) -> str:
        """Ends the answer: releases what was no stop after all, and drops a cut character."""
        text, self._held = self._held, ""
        self._begun = b""
        return self._unmarked(text)

    def _extend(self, new: str) -> str:
        text = self._held + new
        # A match that ends before the new text would have been found by an earlier push.
        starts = [text.find(stop, 1 - len(stop) - len(new)) for stop in self._stops]
        if max(starts) >= 0:
            self.stopped = True
            self._held = ""
            start, met = min(pair for pair in zip(starts, self._stops, strict=True) if pair[0] >= 0)
            self.stop_string = met.translate({ord(mark): own for own, mark in self._marks.items()})
            return text[:start]
        safe = next((at for at in range(len(text)) if self._begins_stop(text[at:])), len(text))
        self._held = text[safe:]
        return text[:safe]

    def _unmarked(self, text: str) -> str:
        return text.encode(errors="ignore").decode() if self._marks else text

    def _begins_stop(self, text: str) -> bool:
        index = bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)
