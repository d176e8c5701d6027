"""What a request comes to."""

from msgspec import Struct

from slotwise_protocol.messages import FinishReason, Score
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
