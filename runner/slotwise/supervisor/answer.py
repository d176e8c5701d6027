"""What a request comes to."""

from array import array
from io import StringIO

from msgspec import Struct

from slotwise_protocol.messages import CallDelta, Delta, FinishReason, Score
from slotwise_protocol.request import ToolCall


class Choice(Struct, frozen=True):
    text: str
    tokens: list[int]
    finish_reason: FinishReason
    shifts: int
    scores: list[Score]
    reasoning: str = ""
    tool_calls: list[ToolCall] = []


class Answer(Struct, frozen=True):
    choices: list[Choice]
    prompt_tokens: int
    cached_tokens: int
    truncated_tokens: int
    seed: int
    prompt_scores: list[Score]

    @property
    def text(self) -> str:
        return self.choices[0].text

    @property
    def completion_tokens(self) -> int:
        return sum(len(choice.tokens) for choice in self.choices)


class Draft:
    """A choice while its deltas arrive."""

    def __init__(self) -> None:
        self.tokens = array("i")
        self._text, self._reasoning = StringIO(), StringIO()
        self._calls: list[tuple[CallDelta, StringIO]] = []
        self._scores: list[Score] = []
        self._last: Delta | None = None

    def extend(self, delta: Delta) -> None:
        self.tokens.extend(delta.tokens)
        self._text.write(delta.text)
        self._reasoning.write(delta.reasoning)
        for call in delta.calls:
            if call.index == len(self._calls):
                self._calls.append((call, StringIO()))
            self._calls[call.index][1].write(call.arguments)
        self._scores += delta.scores
        self._last = delta

    def finished(self) -> Choice:
        assert self._last and self._last.finish_reason
        return Choice(
            self._text.getvalue(),
            list(self.tokens),
            self._last.finish_reason,
            self._last.shifts,
            self._scores,
            self._reasoning.getvalue(),
            [ToolCall(call.id, call.name, arguments.getvalue()) for call, arguments in self._calls],
        )
