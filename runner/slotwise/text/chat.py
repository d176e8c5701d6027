"""A chat as one model needs it, tools and thinking included.

What a template can do is learnt by rendering small chats with it, never from a model's name.
"""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from msgspec.structs import replace

from slotwise.text import tools
from slotwise.text.calls import HERMES, CallFormat, format_in
from slotwise.text.template import ChatTemplate
from slotwise.text.thinking import tags_in
from slotwise_protocol.errors import SlotwiseError
from slotwise_protocol.messages import Reading, Thinking
from slotwise_protocol.request import Chat, Message, Tool, ToolCall

_QUESTION = Message("user", "?")
_TOOL = Tool(
    "probe",
    "Probes a template.",
    '{"type":"object","properties":{"key":{"type":"string","description":""}},"required":["key"]}',
)
_CALL = ToolCall("123456789", _TOOL.name, '{"key":"value"}')
_NAME = re.compile(r"[\w.:/-]{1,128}")


class ChatFormat:
    def __init__(self, source: str | None, bos_token: str | None, eos_token: str | None) -> None:
        self._source = source or ""
        self._template = ChatTemplate(source, bos_token, eos_token)
        self.tags = tags_in(self._source)

    @property
    def calls(self) -> CallFormat:
        return self._own_calls or HERMES

    def check(self, chat: Chat) -> None:
        if chat.think and not self.tags:
            cause = "this model does not think, or not in a form that slotwise can split off"
            raise SlotwiseError.refusal("think", cause)
        names = [tool.name for tool in chat.tools]
        for name in names:
            if not _NAME.fullmatch(name):
                cause = f"{name!r:.130} is no name: use 1 to 128 letters, digits and _ . : / -"
                raise SlotwiseError.refusal("tools", cause)
        if len(set(names)) < len(names):
            raise SlotwiseError.refusal("tools", "two of them have the same name")
        if chat.forced_tool is not None and chat.forced_tool not in names:
            cause = f"{chat.forced_tool!r:.130} is not among the tools"
            raise SlotwiseError.refusal("tool_choice", cause)
        if _must_call(chat) and not names:
            raise SlotwiseError.refusal("tool_choice", "a call is required, but there are no tools")
        if _callable(chat) and not _must_call(chat) and self._has_unknown_calls:
            raise SlotwiseError.refusal(
                "tools",
                "this model writes calls in a format that slotwise cannot read. "
                "Require a call or name a tool with tool_choice, and any model will do",
            )

    def render(self, chat: Chat) -> str:
        messages, variables = self._arranged(chat)
        text = self._template.render(messages, **variables)
        return text + self._closing(chat, text)

    def split(self, chat: Chat) -> tuple[str, str]:
        """Renders it, and cuts it where the last message's content ends."""
        messages, variables = self._arranged(chat)
        before, after = self._template.split(messages, **variables)
        return before, after + self._closing(chat, after)

    def reading(self, chat: Chat, ending: str) -> Reading | None:
        """How to read the answer to a chat whose prompt has this ending."""
        thinking: Thinking = "none"
        if self.tags and (last := chat.messages[-1]).is_continued and last.content:
            thinking = self.tags.state_within(last.content)
        elif self.tags:
            thinking = self.tags.state_after(ending)
        forced = chat.forced_tool is not None
        offered = [replace(t, description="", strict=t.strict or forced) for t in _callable(chat)]
        if thinking == "none" and not offered:
            return None
        return Reading(
            thinking, tuple(offered), _must_call(chat), chat.parallel_tools and not forced
        )

    def _arranged(self, chat: Chat) -> tuple[Sequence[Message], dict[str, Any]]:
        variables: dict[str, Any] = {}
        if chat.think is not None:
            variables["enable_thinking"] = variables["thinking"] = chat.think
        if chat.reasoning_effort:
            variables["reasoning_effort"] = chat.reasoning_effort
        messages, offered = chat.messages, _callable(chat)
        if not offered and not any(each.tool_calls or each.role == "tool" for each in messages):
            return messages, variables
        messages = tools.with_valid_ids(messages)
        if self._own_calls or (self._has_unknown_calls and not offered):
            # All are shown even if one is forced, so that the turns of a chat share a prefix.
            variables["tools"] = [tools.declared(tool) for tool in chat.tools if offered] or None
            return messages if self._takes_several else tools.one_call_each(messages), variables
        messages = tools.as_plain_turns(messages)
        if offered:
            messages = self._instructed(messages, tools.instructions(offered, _must_call(chat)))
        return messages, variables

    def _instructed(self, messages: list[Message], words: str) -> list[Message]:
        first, *rest = messages
        if first.role == "system":
            return [replace(first, content=f"{first.content}\n\n{words}"), *rest]
        if self._takes_system:
            return [Message("system", words), *messages]
        return [replace(first, content=f"{words}\n\n{first.content}"), *rest]

    def _closing(self, chat: Chat, text: str) -> str:
        """Switches thinking off where the template has not."""
        last = chat.messages[-1]
        if not self.tags or chat.think is not False or (last.is_continued and last.content):
            return ""
        if self.tags.state_after(text) == "possible" and self._has_switch:
            return ""
        return self.tags.closing(text)

    @cached_property
    def _own_calls(self) -> CallFormat | None:
        # Some templates put the id inside the call, where the model need not write it.
        text = self._probe_calls(1).replace(f"[CALL_ID]{_CALL.id}", "")
        return format_in(text, _TOOL.name, "key", "value") if _TOOL.description in text else None

    @cached_property
    def _has_unknown_calls(self) -> bool:
        knows_tools = "tool_calls" in self._source or _TOOL.description in self._probe_calls(1)
        return knows_tools and not self._own_calls

    @cached_property
    def _takes_several(self) -> bool:
        return bool(self._probe_calls(2))

    @cached_property
    def _takes_system(self) -> bool:
        return _TOOL.description in self._probe([Message("system", _TOOL.description), _QUESTION])

    @cached_property
    def _has_switch(self) -> bool:
        on, off = (self._probe([_QUESTION], enable_thinking=x, thinking=x) for x in (True, False))
        return on != off

    def _probe_calls(self, count: int) -> str:
        calls = Message("assistant", tool_calls=[_CALL] * count)
        results = [Message("tool", "!", tool_call_id=_CALL.id, name=_CALL.name)] * count
        return self._probe([_QUESTION, calls, *results], tools=[tools.declared(_TOOL)])

    def _probe(self, messages: list[Message], **variables: Any) -> str:
        try:
            return self._template.render(messages, **variables)
        except SlotwiseError:
            return ""


def _must_call(chat: Chat) -> bool:
    return chat.forced_tool is not None or chat.tool_choice == "required"


def _callable(chat: Chat) -> list[Tool]:
    if chat.forced_tool is not None:
        return [tool for tool in chat.tools if tool.name == chat.forced_tool]
    return [] if chat.tool_choice == "none" else chat.tools
