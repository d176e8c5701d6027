"""A chat as one model needs it, tools and thinking included.

What a template can do is learnt by rendering small chats with it, never from a model's name.
"""

import re
from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any

from msgspec.structs import replace

from slotwise.text import turns
from slotwise.text.calls import HERMES, CallFormat, format_in
from slotwise.text.template import ChatTemplate, template_error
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
_RESULT = Message("tool", "!", tool_call_id=_CALL.id, name=_CALL.name)
# A sample chat is written as these names, such as "user call result".
_SAMPLES = {
    "system": Message("system", "."),
    "developer": Message("developer", "."),
    "user": _QUESTION,
    "assistant": Message("assistant", "."),
    "call": Message("assistant", tool_calls=[_CALL]),
    "text+call": Message("assistant", ".", tool_calls=[_CALL]),
    "two-calls": Message("assistant", tool_calls=[_CALL] * 2),
    "result": _RESULT,
}
_MARK = re.compile(r"slotwise\d+x\d+mark")


class ChatFormat:
    def __init__(self, source: str | None, bos_token: str | None, eos_token: str | None) -> None:
        self._source = source or ""
        self._template = ChatTemplate(source, bos_token, eos_token)
        self.tags = tags_in(self._source)
        self._shows = cache(self._shows_sample)
        self._find_parts_roles()

    @property
    def calls(self) -> CallFormat:
        return self._native_format or HERMES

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
        if _offered_tools(chat) and not _must_call(chat) and self._has_unknown_format:
            raise SlotwiseError.refusal(
                "tools",
                "this model writes calls in a format that slotwise cannot read. "
                "Require a call or name a tool with tool_choice, and any model will do",
            )

    def check_arrival(self, chat: Chat) -> None:
        """Refuses a chat if the template would leave out a message's text, or a call."""
        messages, variables = self._arranged(chat)
        # Some formats have no place for words beside a call, and some take them for thinking.
        for message in self._left_out(messages, variables, beside_calls=False):
            quoted = message.content or ", ".join(call.name for call in message.tool_calls)
            quoted = quoted[:60].encode(errors="ignore").decode()
            cause = (
                f"this model's chat template leaves out the {message.role} message {quoted!r}, "
                "so the model would not see it. Remove it, or put its text in a user's message"
            )
            raise template_error(cause)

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
        offered = [replace(tool, description="") for tool in _offered_tools(chat)]
        if thinking == "none" and not offered:
            return None
        parallel = chat.parallel_tools and not forced
        return Reading(thinking, tuple(offered), _must_call(chat), parallel, forced)

    def _arranged(self, chat: Chat) -> tuple[Sequence[Message], dict[str, Any]]:
        """The chat in a form that the template takes. One that it takes already is unchanged."""
        variables: dict[str, Any] = {}
        if chat.think is not None:
            variables["enable_thinking"] = variables["thinking"] = chat.think
        if chat.reasoning_effort:
            variables["reasoning_effort"] = chat.reasoning_effort
        messages, offered = chat.messages, _offered_tools(chat)
        if offered or any(each.tool_calls or each.role == "tool" for each in messages):
            messages = turns.with_valid_ids(messages)
            only_past_calls = self._has_unknown_format and not offered
            if self._native_format or (only_past_calls and self._shows("user call result")):
                # All are shown even if one is forced, so that the turns of a chat share a prefix.
                variables["tools"] = list(map(turns.declared, chat.tools)) if offered else None
                messages = self._with_fitting_calls(messages)
            else:
                messages = turns.as_plain_turns(messages)
                if offered:
                    messages = turns.with_tool_instructions(messages, offered, _must_call(chat))
        return self._with_fitting_turns(messages), variables

    def _with_fitting_calls(self, messages: list[Message]) -> list[Message]:
        if not self._shows("user two-calls result result"):
            messages = turns.one_call_each(messages)
        drops_text = not self._shows("user text+call result")
        if drops_text and self._shows("user assistant call result assistant user"):
            messages = turns.text_before_calls(messages)
        return messages

    def _with_fitting_turns(self, messages: list[Message]) -> list[Message]:
        if not self._shows("system developer user"):
            messages = turns.developers_as_system(messages)
        if not self._shows("system system user assistant system user"):
            messages = turns.one_system_first(messages)
        # Mistral Nemo's shows the system prompt only if the user spoke last.
        ending = {"assistant": "assistant", "tool": "call result"}.get(messages[-1].role, "")
        if self._shows(f"user {ending}") and not self._shows(f"system user {ending}"):
            messages = turns.system_in_user_turn(messages)
        if not self._shows("user user assistant assistant user"):
            messages = turns.joined(messages)
        return messages

    def _closing(self, chat: Chat, text: str) -> str:
        """Switches thinking off where the template has not."""
        last = chat.messages[-1]
        if not self.tags or chat.think is not False or (last.is_continued and last.content):
            return ""
        if self.tags.state_after(text) == "possible" and self._can_disable_thinking:
            return ""
        return self.tags.closing(text)

    @cached_property
    def _native_format(self) -> CallFormat | None:
        # Some templates put the id inside the call, where the model need not write it.
        text = self._probe_calls().replace(f"[CALL_ID]{_CALL.id}", "")
        return format_in(text, _TOOL.name, "key", "value") if _TOOL.description in text else None

    @cached_property
    def _has_unknown_format(self) -> bool:
        knows_tools = "tool_calls" in self._source or _TOOL.description in self._probe_calls()
        return knows_tools and not self._native_format

    @cached_property
    def _can_disable_thinking(self) -> bool:
        on, off = (self._probe([_QUESTION], enable_thinking=x, thinking=x) for x in (True, False))
        return on != off

    def _find_parts_roles(self) -> None:
        """Templates made for images may read a content only as a list of parts."""
        roles = self._template.parts_roles
        samples = {
            "user": "user",
            "system": "system user",
            "assistant": "user assistant user",
            "tool": "user call result",
        }
        for role, names in samples.items():
            if not self._shows_sample(names):
                roles.add(role)
                if not self._shows_sample(names):
                    roles.remove(role)

    def _shows_sample(self, names: str) -> bool:
        """Whether the template renders this sample chat and leaves nothing out."""
        try:
            return not self._left_out(_sample(names), {}, beside_calls=True)
        except SlotwiseError:
            return False

    def _left_out(
        self, messages: Sequence[Message], variables: dict[str, Any], beside_calls: bool
    ) -> list[Message]:
        """Renders them with a mark after each text and in each call, and looks for the marks."""
        marked, owners = [], {}
        for at, message in enumerate(messages):
            content, calls = message.content, []
            if content.strip():
                content += (mark := f"slotwise{at}x0mark")
                if beside_calls or not message.tool_calls:
                    owners[mark] = message
            for index, call in enumerate(message.tool_calls, 1):
                owners[mark := f"slotwise{at}x{index}mark"] = message
                calls.append(replace(call, arguments=f'{{"key":"{mark}"}}'))
            marked.append(replace(message, content=content, tool_calls=calls))
        found = set(_MARK.findall(self._template.render(marked, **variables)))
        return [message for mark, message in owners.items() if mark not in found]

    def _probe_calls(self) -> str:
        return self._probe(_sample("user call result"), tools=[turns.declared(_TOOL)])

    def _probe(self, messages: list[Message], **variables: Any) -> str:
        try:
            return self._template.render(messages, **variables)
        except SlotwiseError:
            return ""


def _sample(names: str) -> list[Message]:
    return [_SAMPLES[name] for name in names.split()]


def _must_call(chat: Chat) -> bool:
    return chat.forced_tool is not None or chat.tool_choice == "required"


def _offered_tools(chat: Chat) -> list[Tool]:
    if chat.forced_tool is not None:
        return [tool for tool in chat.tools if tool.name == chat.forced_tool]
    return [] if chat.tool_choice == "none" else chat.tools
