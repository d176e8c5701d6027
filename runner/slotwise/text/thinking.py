"""How models mark their thinking."""

from typing import NamedTuple

from slotwise_protocol.messages import Thinking


class Tags(NamedTuple):
    open: str
    close: str
    # What the model has learnt to put between its thinking and its answer.
    gap: str

    def state_after(self, prompt: str) -> Thinking:
        ending = prompt.rstrip()
        if ending.endswith(self.close):
            return "none"
        return "begun" if ending.endswith(self.open) else "possible"

    def state_within(self, answer: str) -> Thinking:
        return "begun" if answer.rfind(self.open) > answer.rfind(self.close) else "none"

    def closing(self, prompt: str) -> str:
        """What to add to a prompt so that the thinking is over."""
        state = self.state_after(prompt)
        if state == "none":
            return ""
        newline = self.gap[:1]
        opening = self.open + newline if state == "possible" else ""
        return opening + newline + self.close + self.gap


_KNOWN = (
    Tags("<think>", "</think>", "\n\n"),
    Tags("[THINK]", "[/THINK]", ""),
    Tags("<|channel>thought", "<channel|>", ""),
)


def tags_in(template: str) -> Tags | None:
    return next((tags for tags in _KNOWN if tags.open in template or tags.close in template), None)
