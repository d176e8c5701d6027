"""How models mark their thinking."""

from dataclasses import dataclass
from math import inf

from slotwise.text import channels
from slotwise_protocol.messages import Thinking

# Under a limit on its thinking, an answer is left this many tokens, or else half of all.
ANSWER_TOKENS = 256


@dataclass(frozen=True, slots=True)
class Tags:
    open: str
    close: str
    # The white space that the model has learnt to put before each tag, and before its answer.
    before_open: str = ""
    before_close: str = ""
    gap: str = ""
    # Markup that is never a part of the answer, though the model may write it there.
    strays: tuple[str, ...] = ()

    def are_in(self, template: str) -> bool:
        return self.open in template or self.close in template

    def state_after(self, prompt: str) -> Thinking:
        ending = prompt.rstrip()
        if ending.endswith(self.close):
            return "none"
        return "begun" if ending.endswith(self.open) else "possible"

    def state_within(self, answer: str) -> Thinking:
        return "begun" if answer.rfind(self.open) > answer.rfind(self.close) else "none"

    def closing(self, prompt: str, has_tools: bool) -> str:
        """What to add to a prompt so that the thinking is over."""
        state = self.state_after(prompt)
        if state == "none":
            return ""
        opening = self.before_open + self.open + self.gap[:1] if state == "possible" else ""
        return opening + self.before_close + self.close + self.gap

    def literals(self, bound: bool) -> dict[str, list[str]]:
        """By name, the spellings of the markup that a grammar holds the model to."""
        texts = {"open": [self.open, self.before_open + self.open], "gap": [self.gap]}
        return {name: each for name, each in texts.items() if bound and each[0]}


class ChannelTags(Tags):
    """Thinking that is a message of its own, as in gpt-oss.

    "possible" stands before a header. So does "none" if there are tools, as a call is made in
    the header. Otherwise "none" stands in the final message.
    """

    def are_in(self, template: str) -> bool:
        return channels.CHANNEL in template and channels.MESSAGE in template

    def state_after(self, prompt: str) -> Thinking:
        if prompt.endswith((channels.FINAL, channels.MESSAGE + self.close + channels.TURN)):
            return "none"
        return "begun" if prompt.endswith(self.open) else "possible"

    def state_within(self, answer: str) -> Thinking:
        return "none"

    def closing(self, prompt: str, has_tools: bool) -> str:
        state = self.state_after(prompt)
        if state == "none":
            return ""
        opening = self.open if state == "possible" else ""
        return opening + self.close + channels.TURN + ("" if has_tools else channels.FINAL)

    def literals(self, bound: bool) -> dict[str, list[str]]:
        return {"turn": [channels.TURN]} | {str(k): v for k, v in channels.HEADERS.items()}


_KNOWN = (
    ChannelTags(channels.ANALYSIS, channels.END, strays=channels.MARKS),
    Tags("<think>", "</think>", before_close="\n", gap="\n\n"),
    Tags("[THINK]", "[/THINK]"),
    Tags("<|channel>thought", "<channel|>", before_close="\n", strays=("<|channel>", "<channel|>")),
    Tags("<seed:think>", "</seed:think>"),
)


def tags_in(template: str) -> Tags | None:
    return next((tags for tags in _KNOWN if tags.are_in(template)), None)


def thinking_limit(max_thinking: int | None, room: float) -> float:
    """The most tokens of thinking that leave space for an answer in `room` tokens."""
    if max_thinking is None:
        return inf
    return min(max_thinking, room - min(ANSWER_TOKENS, room / 2))
