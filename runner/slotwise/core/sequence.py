"""A request, and the sequence that generates each of its choices.

A sequence's state follows from its request and the tokens appended to it, so appending the same
tokens to a new sequence replays it, shifts included.
"""

from array import array
from dataclasses import dataclass
from typing import TypeAlias

from slotwise_protocol.messages import FinishReason

TokenArray: TypeAlias = "array[int]"
# Aged priority, arrival, choice. Lower runs first.
Rank = tuple[int, int, int]

UNBOUNDED_WINDOWS = 10


@dataclass(slots=True, kw_only=True, eq=False)
class Request:
    id: int
    prompt: TokenArray
    window: int
    max_tokens: int | None = None
    shift: bool = False
    keep: int = 0
    priority: int = 0
    salt: str = ""
    # The next position of the prompt whose logits are wanted, while there is one.
    scores_from: int | None = None

    def __post_init__(self) -> None:
        assert 0 < len(self.prompt) < self.window

    def note_computed(self, length: int) -> None:
        if self.scores_from is not None:
            self.scores_from = max(self.scores_from, length) if length < len(self.prompt) else None


class Sequence:
    def __init__(self, request: Request, choice: int = 0) -> None:
        self.request = request
        self.choice = choice
        # What the next token attends to. Choices share the prompt's array until they grow.
        self.tokens = request.prompt
        self.output = array("i")
        self.shifts = 0
        self.finish_reason: FinishReason | None = None
        self.rank: Rank = (0, 0, choice)
        self.failures = 0
        # Where others will want to fork from it, in memory that forks only at its end.
        self.checkpoints: list[int] = []

    @property
    def reusable(self) -> int:
        """How many of its tokens may come from other slots. Cells hold no logits."""
        scores_from = self.request.scores_from
        return len(self.tokens) - 1 if scores_from is None else scores_from

    @property
    def output_left(self) -> int:
        limit = self.request.max_tokens or UNBOUNDED_WINDOWS * self.request.window
        return limit - len(self.output)

    @property
    def growth_left(self) -> int:
        """The most cells that it can come to need beyond its tokens. A last token needs none."""
        return min(self.output_left, self.request.window - len(self.tokens)) - 1

    def append(self, token: int, stops: bool) -> None:
        assert self.finish_reason is None
        if not self.output:
            self.tokens = self.tokens[:]
        self.tokens.append(token)
        self.output.append(token)
        self.failures = 0
        if stops:
            self.finish_reason = "stop"
        elif self.output_left == 0:
            self.finish_reason = "length"
        elif len(self.tokens) == self.request.window:
            self._shift()

    def _shift(self) -> None:
        window, keep = self.request.window, self.request.keep
        dropped = (window - keep) // 2
        if self.request.shift and 4 * dropped >= window:
            del self.tokens[keep : keep + dropped]
            self.shifts += 1
        else:
            self.finish_reason = "length"


def common_length(a: TokenArray, b: TokenArray) -> int:
    """The length of the common prefix. Bisecting keeps the comparisons in C."""
    low, high = 0, min(len(a), len(b))
    while low < high:
        middle = (low + high + 1) // 2
        if a[low:middle] == b[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low
