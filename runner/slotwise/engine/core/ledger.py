"""Which slots hold which cells: a tree of spans, with one root for each cache salt.

Invariants:
- A slot's tokens are the spans from a root down to its tip, and it is an owner of exactly those.
- Every span has an owner, and no child with the same owners.
- A span is physical: equal tokens computed twice are two spans. So `used` is libllama's count.
- Every fork and trim is recorded as an operation for the backend to repeat.
"""

from array import array
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from slotwise.engine.core.sequence import TokenArray, common_length
from slotwise.engine.core.step import Fork, Operation, Trim


@dataclass(slots=True, eq=False)
class Span:
    parent: "Span | None"
    start: int
    tokens: TokenArray
    owners: set[int]
    children: list["Span"] = field(default_factory=list)

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class Match(NamedTuple):
    """Each of `slots` begins with the same `length` cells."""

    length: int
    slots: frozenset[int]


NO_MATCH = Match(0, frozenset())


class Ledger:
    def __init__(self) -> None:
        self.used = 0
        self.roots: dict[str, Span] = {}
        self.tips: dict[int, Span] = {}
        self._operations: list[Operation] = []

    def length(self, slot: int) -> int:
        return self.tips[slot].end

    def private_cells(self, slot: int) -> int:
        """How many cells closing the slot would free."""
        tip = self.tips[slot]
        return len(tip.tokens) if len(tip.owners) == 1 else 0

    def cells_of(self, slots: Iterable[int], counted: set[Span]) -> int:
        """Leaves out the spans that are `counted` already, and adds the others to them."""
        cells = 0
        for slot in slots:
            span: Span | None = self.tips[slot]
            while span and span not in counted:
                counted.add(span)
                cells, span = cells + len(span.tokens), span.parent
        return cells

    def shared_cells(self, slots: Set[int]) -> int:
        """How many cells more than one of these slots holds."""
        spans = list(self.roots.values()) if len(slots) > 1 else []
        cells = 0
        while spans:
            span = spans.pop()
            if len(span.owners) > 1 and len(span.owners & slots) > 1:
                cells += len(span.tokens)
                spans += span.children
        return cells

    def shared_length(self, slot: int, others: Set[int]) -> int:
        """How many of the slot's leading cells one of `others` holds too."""
        return next((s.end for s in self._path(slot) if not s.owners.isdisjoint(others)), 0)

    def match(self, salt: str, tokens: TokenArray, whole: bool = False) -> Match:
        """The longest prefix of `tokens` in any slot. If `whole`, the slot must end there."""
        best = NO_MATCH
        spans = [self.roots[salt]] if salt in self.roots else []
        while spans:
            span = spans.pop()
            length = span.start + common_length(span.tokens, tokens[span.start : span.end])
            if length > best.length:
                slots = frozenset(s for s in span.owners if not whole or self.length(s) == length)
                best = Match(length, slots) if slots else best
            if length == span.end < len(tokens):
                following = tokens[length]
                spans += [child for child in span.children if child.tokens[0] == following]
        return best

    def open(self, slot: int, salt: str) -> None:
        assert slot not in self.tips
        root = self.roots.setdefault(salt, Span(None, 0, array("i"), set()))
        root.owners.add(slot)
        self.tips[slot] = root

    def fork(self, source: int, target: int, length: int) -> None:
        assert target not in self.tips and 0 < length <= self.length(source)
        self.tips[target] = self._span_ending_at(source, length)
        for span in self._path(target):
            span.owners.add(target)
        self._operations.append(Fork(source, target, length))

    def extend(self, slot: int, tokens: TokenArray) -> None:
        tip = self.tips[slot]
        if tip.parent and len(tip.owners) == 1:
            tip.tokens += tokens
        else:
            self.tips[slot] = Span(tip, tip.end, tokens[:], {slot})
            tip.children.append(self.tips[slot])
        self.used += len(tokens)

    def trim(self, slot: int, length: int) -> None:
        assert length <= self.length(slot)
        if length == self.length(slot):
            return
        tip = self._span_ending_at(slot, length)
        released = [span for span in self._path(slot) if span.end > length]
        self.tips[slot] = tip
        for span in released:
            span.owners.remove(slot)
            if not span.owners:
                assert span.parent
                span.parent.children.remove(span)
                self.used -= len(span.tokens)
        for span in released:
            self._merge_into_child(span)
        self._operations.append(Trim(slot, length))

    def clear(self, slot: int) -> None:
        """Empties a slot, also of what a failed decode may have left in it."""
        if self.length(slot):
            self.trim(slot, 0)
        else:
            self._operations.append(Trim(slot, 0))

    def close(self, slot: int) -> None:
        self.trim(slot, 0)
        root = self.tips.pop(slot)
        root.owners.remove(slot)
        if not root.owners:
            self.roots = {salt: span for salt, span in self.roots.items() if span is not root}

    def take_operations(self) -> tuple[Operation, ...]:
        operations, self._operations = tuple(self._operations), []
        return operations

    def _path(self, slot: int) -> Iterator[Span]:
        """From the slot's tip up to its root."""
        span: Span | None = self.tips[slot]
        while span:
            yield span
            span = span.parent

    def _span_ending_at(self, slot: int, length: int) -> Span:
        span = next(s for s in self._path(slot) if s.start < length or not s.parent)
        if span.end == length:
            return span
        assert span.parent
        cut = length - span.start
        head = Span(span.parent, span.start, span.tokens[:cut], set(span.owners), [span])
        span.parent.children[span.parent.children.index(span)] = head
        span.parent, span.start, span.tokens = head, length, span.tokens[cut:]
        return head

    @staticmethod
    def _merge_into_child(span: Span) -> None:
        if span.children and len(span.children[0].owners) == len(span.owners):
            assert span.parent
            (child,) = span.children
            child.parent, child.start = span.parent, span.start
            child.tokens = span.tokens + child.tokens
            span.parent.children[span.parent.children.index(span)] = child
