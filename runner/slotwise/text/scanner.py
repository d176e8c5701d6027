"""Reads bytes that arrive in pieces. Each method is a generator that yields when it needs more."""

import re
from collections.abc import Callable, Collection, Generator
from typing import NoReturn, TypeVar

T = TypeVar("T")
Scan = Generator[None, None, T]
Sink = Callable[[bytes], object]

_SPACE = b" \t\n\r\f\v"
_JSON_SYNTAX = re.compile(rb'\\.?|["{}]', re.DOTALL)


def _discard(text: bytes) -> None:
    pass


class Scanner:
    def __init__(self) -> None:
        self.unread = b""

    def take(self, count: int) -> bytes:
        taken, self.unread = self.unread[:count], self.unread[count:]
        return taken

    def skip_space(self) -> Scan[None]:
        while not (rest := self.unread.lstrip()):
            self.unread = b""
            yield
        self.unread = rest

    def opening(self, markers: Collection[bytes]) -> Scan[bytes | None]:
        """Takes the marker that comes first, however it is spaced. With none, takes nothing."""
        by_squeezed = {squeezed(marker): marker for marker in markers}
        while True:
            seen = squeezed(self.unread)
            for wanted, marker in by_squeezed.items():
                if seen.startswith(wanted):
                    for _ in wanted:
                        self.unread = self.unread.lstrip()[1:]
                    return marker
            if not any(wanted.startswith(seen) for wanted in by_squeezed):
                return None
            yield

    def until(self, *markers: bytes, sink: Sink = _discard, trim: bool = False) -> Scan[bytes]:
        """Takes the next marker. `sink` gets what is before it, less the white space if `trim`."""
        initials = {marker[0] for marker in markers}
        while True:
            text = self.unread
            near = () if initials.isdisjoint(text) else markers
            found = [(at, marker) for marker in near if (at := text.find(marker)) >= 0]
            safe = min((_partial_match_at(text, marker) for marker in near), default=len(text))
            end, marker = min(found, default=(safe, b""))
            sink(self.take(len(text[:end].rstrip()) if trim else end))
            if found:
                self.unread = text[end + len(marker) :]
                return marker
            yield

    def word(self, end: bytes) -> Scan[bytes]:
        word = bytearray()
        yield from self.until(end, sink=word.extend)
        return bytes(word)

    def word_before(self, *ends: bytes) -> Scan[bytes]:
        """Leaves its end unread."""
        word = bytearray()
        end = yield from self.until(*ends, sink=word.extend)
        self.unread = end + self.unread
        return bytes(word)

    def peek(self) -> Scan[bytes]:
        while not self.unread:
            yield
        return self.unread[:1]

    def json_string(self, sink: Sink) -> Scan[None]:
        """Takes the rest of a string whose opening quote has been taken."""
        while (yield from self.until(b'"', b"\\", sink=sink)) != b'"':
            yield from self.peek()
            sink(b"\\" + self.take(1))
        sink(b'"')

    def json_until(self, marker: bytes, sink: Sink) -> Scan[None]:
        """Takes the next marker that is not inside a JSON string."""
        while (yield from self.until(marker, b'"', sink=sink)) != marker:
            sink(b'"')
            yield from self.json_string(sink)

    def json_object(self, sink: Sink) -> Scan[None]:
        """The object must be well formed."""
        depth, quoted = 0, False
        while True:
            end = len(self.unread)
            for match in _JSON_SYNTAX.finditer(self.unread):
                if match[0] == b"\\":
                    end -= 1  # The character that it escapes is yet to come.
                elif match[0] == b'"':
                    quoted = not quoted
                elif not quoted:
                    depth += 1 if match[0] == b"{" else -1
                    if not depth:
                        sink(self.take(match.end()))
                        return
            sink(self.take(end))
            yield

    def rest(self, sink: Sink) -> Scan[NoReturn]:
        while True:
            sink(self.take(len(self.unread)))
            yield


def squeezed(text: bytes) -> bytes:
    return text.translate(None, _SPACE)


def _partial_match_at(text: bytes, marker: bytes) -> int:
    """Where the text ends in the first part of the marker, or else its length."""
    at = max(0, len(text) - len(marker))
    while (at := text.find(marker[:1], at)) >= 0:
        if marker.startswith(text[at:]):
            return at
        at += 1
    return len(text)
