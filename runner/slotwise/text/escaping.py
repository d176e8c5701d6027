"""Escapes every string that a caller put into a chat, so that none becomes a control token."""

import json
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from slotwise_protocol.request import Chat, Message, Tool, ToolCall


def escaped(chat: Chat, escape: Callable[[str], str]) -> Chat:
    """Roles and tools' names are left alone: no control token fits their patterns."""

    def optional(text: str | None) -> str | None:
        return text and escape(text)

    def within(value: object) -> object:
        if isinstance(value, dict):
            return {escape(key): within(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(within, value))
        return escape(value) if isinstance(value, str) else value

    def in_json(text: str) -> str:
        """JSON can spell a control token in many ways, so it is parsed first."""
        try:
            value = within(msgspec.json.decode(text.strip() or "{}"))
        except (msgspec.DecodeError, RecursionError):
            value = escape(text)
        return json.dumps(value, ensure_ascii=False)

    messages = [
        Message(
            each.role,
            escape(each.content),
            optional(each.reasoning),
            [
                ToolCall(escape(call.id), escape(call.name), in_json(call.arguments))
                for call in each.tool_calls
            ],
            optional(each.tool_call_id),
            optional(each.name),
        )
        for each in chat.messages
    ]
    tools = [Tool(t.name, escape(t.description), in_json(t.parameters)) for t in chat.tools]
    effort = optional(chat.reasoning_effort)
    return replace(chat, messages=messages, tools=tools, reasoning_effort=effort)
