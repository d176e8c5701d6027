"""Turns token bytes into text that is safe to stream."""

import codecs
from bisect import bisect_left
from collections.abc import Sequence

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")
# A lone surrogate, which no decoded text holds.
_HIDDEN = "\ud800"


class Holdback:
    """Holds back an unfinished character, and any text that may yet become a stop string."""

    def __init__(self, stop: Sequence[str]) -> None:
        self.stopped = False
        self._stops = sorted(stop)
        self._initials = {string[0] for string in stop}
        self._decoder = _Utf8Decoder(errors="replace")
        self._held = ""
        # The held text again, with each character of a control token hidden.
        self._visible = ""

    def push(self, piece: bytes) -> str:
        """Returns the text that is now safe. Nothing follows a stop string."""
        if self.stopped:
            return ""
        new = self._decoder.decode(piece)
        if not new or (not self._held and self._initials.isdisjoint(new)):
            return new
        return self._extend(new, new)

    def is_sought(self, control: bytes) -> bool:
        """Whether a stop string spells this control token."""
        text = control.decode(errors="replace")
        return bool(text) and any(text in stop for stop in self._stops)

    def push_control(self, control: bytes) -> str:
        """A control token may be part of a stop string, but is never part of the text."""
        if self.stopped or not self.is_sought(control):
            return ""
        new = control.decode(errors="replace")
        return self._extend(new, _HIDDEN * len(new))

    def flush(self) -> str:
        """Ends the answer: releases what was no stop after all, and drops a cut character."""
        self._decoder.reset()
        return self._release(len(self._held))

    def _extend(self, new: str, visible: str) -> str:
        text = self._held = self._held + new
        self._visible += visible
        # A match that ends before the new text would have been found by an earlier push.
        starts = [text.find(stop, 1 - len(stop) - len(new)) for stop in self._stops]
        if max(starts) >= 0:
            self.stopped = True
            said = self._release(min(start for start in starts if start >= 0))
            self._held = self._visible = ""
            return said
        safe = next((at for at in range(len(text)) if self._begins_stop(text[at:])), len(text))
        return self._release(safe)

    def _release(self, count: int) -> str:
        said = self._visible[:count].replace(_HIDDEN, "")
        self._held, self._visible = self._held[count:], self._visible[count:]
        return said

    def _begins_stop(self, text: str) -> bool:
        index = bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)
