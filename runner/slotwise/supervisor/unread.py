"""The deltas that a stream's reader has yet to take. Those of words alone may be merged."""

from collections import deque

from msgspec import Struct

from slotwise_protocol.messages import Delta

MAX_UNREAD_BYTES = 2 << 20
# What a token, a call or a candidate is taken to weigh beside its text.
OBJECT_BYTES = 200


class _Words(Struct, gc=False):
    """A choice's tokens in a row, which are all text or all thinking."""

    choice: int
    thinking: bool
    tokens: list[int]
    texts: list[str]
    size_bytes: int = 0


class UnreadDeltas:
    def __init__(self, merges: bool) -> None:
        self._merges = merges
        self.size_bytes = 0
        self._entries: deque[Delta | _Words] = deque()
        # By choice: its last entry, where that can take more tokens.
        self._open: dict[int, _Words] = {}

    def add_token(self, choice: int, token: int, text: str, thinking: bool = False) -> None:
        words = self._open.get(choice)
        if words is None or words.thinking != thinking:
            self._entries.append(words := _Words(choice, thinking, [], []))
            if self._merges:
                self._open[choice] = words
        words.tokens.append(token)
        words.texts.append(text)
        words.size_bytes += (size_bytes := OBJECT_BYTES + len(text))
        self.size_bytes += size_bytes

    def add(self, delta: Delta) -> None:
        more = delta.text or delta.finish_reason or delta.scores or delta.calls
        if delta.reasoning and len(delta.tokens) == 1 and not more:
            self.add_token(delta.choice, delta.tokens[0], delta.reasoning, thinking=True)
        else:
            self._open.pop(delta.choice, None)
            self._entries.append(delta)
            self.size_bytes += _size_bytes(delta)

    def take(self) -> Delta | None:
        if not self._entries:
            return None
        entry = self._entries.popleft()
        if not isinstance(entry, _Words):
            self.size_bytes -= _size_bytes(entry)
            return entry
        self.size_bytes -= entry.size_bytes
        if self._open.get(entry.choice) is entry:
            del self._open[entry.choice]
        text = "".join(entry.texts)
        if entry.thinking:
            return Delta(0, entry.choice, "", entry.tokens, reasoning=text)
        return Delta(0, entry.choice, text, entry.tokens)


def _size_bytes(delta: Delta) -> int:
    candidates = sum(len(score.top) for score in delta.scores) if delta.scores else 0
    objects = 1 + len(delta.calls) + candidates
    return len(delta.text) + len(delta.reasoning) + OBJECT_BYTES * objects
