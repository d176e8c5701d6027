"""Which slots hold which cells: a tree of spans, with one root for each cache salt.

Invariants:
- A slot's tokens are the spans from a root down to its tip, and it is an owner of exactly those.
- Every span has an owner, and no child with the same owners.
- A span is physical: equal tokens computed twice are two spans. So `used` is libllama's count.
- A running sequence's slot is pinned, and a span's `pins` is the number of its pinned owners.
- Every fork and trim is recorded as an operation for the backend to repeat.
"""

from array import array
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from slotwise.engine.core.sequence import TokenArray, common_length
from slotwise.engine.core.step import PENDING, Fork, Operation, Trim


@dataclass(slots=True, eq=False)
class Span:
    parent: "Span | None"
    start: int
    tokens: TokenArray
    owners: set[int]
    pins: int = 0
    # By their first tokens.
    children: dict[int, list["Span"]] = field(default_factory=dict)
    # The owners whose tip it is.
    ending: set[int] = field(default_factory=set)

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def attach(self) -> None:
        assert self.parent
        self.parent.children.setdefault(self.tokens[0], []).append(self)

    def detach(self) -> None:
        assert self.parent
        siblings = self.parent.children[self.tokens[0]]
        siblings.remove(self)
        if not siblings:
            del self.parent.children[self.tokens[0]]


class Match(NamedTuple):
    """Each of `slots` begins with the same `length` cells: all that end there, or else any one."""

    length: int
    slots: frozenset[int]


NO_MATCH = Match(0, frozenset())


class Ledger:
    def __init__(self) -> None:
        self.used = 0
        # The cells that pinned slots hold, and those that several of them hold.
        self.pinned_cells = self.shared_cells = 0
        self._pinned: set[int] = set()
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

    def pinned_length(self, slot: int) -> int:
        """How many of the slot's leading cells a pinned slot holds."""
        return next((span.end for span in self._path(slot) if span.pins), 0)

    def shared_length(self, slot: int, others: Set[int]) -> int:
        """How many of the slot's leading cells one of `others` holds too."""
        return next((s.end for s in self._path(slot) if not s.owners.isdisjoint(others)), 0)

    def match(self, salt: str, tokens: TokenArray, whole: bool = False) -> Match:
        """The longest prefix of `tokens` in any slot. If `whole`, the slot must end there."""
        best = NO_MATCH
        spans = [self.roots[salt]] if salt in self.roots else []
        while spans:
            span = spans.pop()
            held, length = span.tokens, span.start
            # Short prefixes are computed many times over, and one token rules most copies out.
            offset = best.length - length
            if (
                0 <= offset < len(held)
                and held[offset] not in tokens[best.length : best.length + 1]
            ):
                continue
            wanted = tokens[length : length + len(held)]
            is_passed = held == wanted
            length += len(held) if is_passed else common_length(held, wanted)
            ending = span.ending if is_passed else ()
            if length > best.length and (ending or not whole):
                best = Match(length, frozenset(ending or [next(iter(span.owners))]))
            if is_passed and length < len(tokens):
                spans += span.children.get(tokens[length], ())
        return best

    def open(self, slot: int, salt: str) -> None:
        assert slot not in self.tips
        root = self.roots.setdefault(salt, Span(None, 0, array("i"), set()))
        root.owners.add(slot)
        self._move_tip(slot, root)

    def fork(self, source: int, target: int, length: int) -> None:
        assert target not in self.tips and 0 < length <= self.length(source)
        self._move_tip(target, self._span_ending_at(source, length))
        for span in self._path(target):
            span.owners.add(target)
        self._operations.append(Fork(source, target, length))

    def pin(self, slot: int) -> None:
        self._pinned.add(slot)
        self._add_pins(self._path(slot), 1)

    def unpin(self, slot: int) -> None:
        self._pinned.remove(slot)
        self._add_pins(self._path(slot), -1)

    def extend(self, slot: int, tokens: TokenArray) -> None:
        tip, count = self.tips[slot], len(tokens)
        if tip.parent and len(tip.owners) == 1:
            tip.tokens += tokens
        else:
            tip = Span(tip, tip.end, tokens[:], {slot}, pins=int(slot in self._pinned))
            tip.attach()
            self._move_tip(slot, tip)
        self.used += count
        if tip.pins:
            self.pinned_cells += count

    def confirm(self, slot: int, position: int, token: int) -> int:
        """Returns the token in one of the cells that the slot has just gained.

        A PENDING one is now known to be `token`. If it is never known, no prompt matches it.
        """
        tip = self.tips[slot]
        tokens, offset = tip.tokens, position - tip.start
        held = tokens[offset]
        if held == PENDING:
            if offset:
                tokens[offset] = token
            else:
                tip.detach()
                tokens[0] = token
                tip.attach()
        return held

    def trim(self, slot: int, length: int) -> None:
        assert length <= self.length(slot)
        if length == self.length(slot):
            return
        tip = self._span_ending_at(slot, length)
        released = [span for span in self._path(slot) if span.end > length]
        self._move_tip(slot, tip)
        if slot in self._pinned:
            self._add_pins(released, -1)
        for span in released:
            span.owners.remove(slot)
            if not span.owners:
                span.detach()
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
        assert slot not in self._pinned
        self.trim(slot, 0)
        root = self.tips.pop(slot)
        root.ending.remove(slot)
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

    def _move_tip(self, slot: int, tip: Span) -> None:
        if slot in self.tips:
            self.tips[slot].ending.remove(slot)
        self.tips[slot] = tip
        tip.ending.add(slot)

    def _add_pins(self, spans: Iterable[Span], change: int) -> None:
        for span in spans:
            fewer = min(span.pins, span.pins + change)
            span.pins += change
            if fewer == 0:
                self.pinned_cells += change * len(span.tokens)
            elif fewer == 1:
                self.shared_cells += change * len(span.tokens)

    def _span_ending_at(self, slot: int, length: int) -> Span:
        span = next(s for s in self._path(slot) if s.start < length or not s.parent)
        if span.end == length:
            return span
        cut = length - span.start
        head = Span(span.parent, span.start, span.tokens[:cut], set(span.owners), span.pins)
        span.detach()
        span.parent, span.start, span.tokens = head, length, span.tokens[cut:]
        head.attach()
        span.attach()
        return head

    @staticmethod
    def _merge_into_child(span: Span) -> None:
        if len(span.children) != 1:
            return
        ((child, *_),) = span.children.values()
        if len(child.owners) == len(span.owners):
            span.detach()
            child.parent, child.start = span.parent, span.start
            child.tokens = span.tokens + child.tokens
            child.attach()
