"""From text, ids or OpenAI-style messages, and the keywords that shape them, to a prompt."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType, field
from msgspec.structs import replace

from slotwise.client.checks import builtin, checked, refusal
from slotwise.client.keywords import ChatKeywords, ToolLike
from slotwise.client.schemas import description, schema_text
from slotwise_protocol.request import Chat, Message, Prompt, Text, Tokens, Tool, ToolCall

PromptLike = str | Sequence[Mapping[str, Any] | Message] | Sequence[int] | Prompt

MEDIA = ("images", "audio")


class _Part(Struct):
    type: Literal["text"]
    text: str


class _Function(Struct):
    name: str
    arguments: str | dict[str, Any] = "{}"


class _Call(Struct):
    function: _Function
    id: str = ""


class _Turn(Struct):
    role: str
    content: str | list[_Part] | UnsetType | None = UNSET
    reasoning: str | None = None
    reasoning_content: str | None = None
    thinking: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    name: str | None = None
    # These are here to be refused.
    function_call: Any = None
    images: Any = None
    audio: Any = None


class _Tool(Struct):
    name: str
    description: str | None = None
    parameters: dict[str, Any] = field(default_factory=lambda: {"type": "object", "properties": {}})
    strict: bool | None = None


class Prompter:
    def __init__(
        self, has_template: bool, system: str | None = None, raw: bool = False, **chat: Any
    ) -> None:
        if unknown := chat.keys() - ChatKeywords.__annotations__:
            raise refusal(min(unknown), "there is no such keyword")
        self._system = system
        self._chat = {name: value for name, value in chat.items() if value is not None}
        if "tools" in self._chat:
            if isinstance(chat["tools"], str | Mapping) or not isinstance(chat["tools"], Iterable):
                raise refusal("tools", "give a list of tools")
            self._chat["tools"] = [_tool(tool) for tool in chat["tools"]]
        self._needs_chat = "system" if system is not None else next(iter(self._chat), None)
        if raw and self._needs_chat:
            raise refusal(self._needs_chat, "it needs a chat, and raw=True skips the template")
        self._raw = raw
        self._plain = raw or not (has_template or self._needs_chat)

    def __call__(self, given: PromptLike) -> Prompt:
        prompt = self._read(builtin(given))
        if isinstance(prompt, Chat):
            if self._raw:
                raise refusal("raw", "it needs text, and this prompt holds messages")
            messages = prompt.messages
            if self._system is not None and messages and messages[0].role != "system":
                messages = [Message("system", self._system), *messages]
            prompt = replace(prompt, messages=messages, **self._chat)
        elif self._needs_chat:
            raise refusal(self._needs_chat, "it needs a chat, and this prompt is text or ids")
        return checked(prompt, type(prompt), "prompt")

    def _read(self, given: object) -> Prompt:
        if isinstance(given, Prompt):
            return given
        if isinstance(given, str):
            return Text(given) if self._plain else Chat([Message("user", given)])
        if not isinstance(given, Sequence) or isinstance(given, bytes):
            kind = type(given).__name__
            raise refusal("prompt", f"give text, a list of messages or token ids, not {kind}")
        if given and isinstance(given[0], int):
            return Tokens(list(given))
        return Chat([message(each) for each in given])


def message(given: object) -> Message:
    if isinstance(given, Message):
        return given
    turn = checked(given, _Turn, "messages")
    for name in ("function_call", *MEDIA):
        if getattr(turn, name):
            raise refusal("messages", f'"{name}" is not supported, and would not reach the model')
    thought = turn.reasoning or turn.reasoning_content or turn.thinking
    if turn.content is UNSET and not (turn.tool_calls or thought):
        raise refusal("messages", f'a message with the role "{turn.role}" has no "content"')
    content = turn.content or ""
    return Message(
        # Few templates know the developer role.
        role="system" if turn.role == "developer" else turn.role,
        content=content if isinstance(content, str) else "\n".join(part.text for part in content),
        reasoning=thought,
        tool_calls=[_call(call) for call in turn.tool_calls or []],
        tool_call_id=turn.tool_call_id,
        name=turn.name,
    )


def _call(call: _Call) -> ToolCall:
    arguments = call.function.arguments
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return ToolCall(call.id, call.function.name, text)


def _tool(given: ToolLike) -> Tool:
    if isinstance(given, Tool):
        return given
    if isinstance(given, type):
        return Tool(given.__name__, description(given), schema_text(given, "tools"))
    flat = given.get("function", given) if isinstance(given, Mapping) else given
    tool = checked(flat, _Tool, "tools")
    parameters = schema_text(tool.parameters, "tools")
    return Tool(tool.name, tool.description or "", parameters, bool(tool.strict))
