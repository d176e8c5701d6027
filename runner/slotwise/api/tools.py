"""Tools, and the calls in a chat's history. Both dialects write them alike."""

from collections.abc import Sequence
from typing import Annotated, Any

from msgspec import Meta, Struct

from slotwise.api.constraints import json_text
from slotwise.api.refusals import refusal
from slotwise_protocol.request import Tool, ToolCall

MAX_TOOLS = 256


class Function(Struct):
    """As it is declared, called or chosen."""

    name: Annotated[str, Meta(min_length=1, max_length=256)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    arguments: dict[str, Any] | str | None = None


class ToolEntry(Struct):
    type: str | None = None
    id: str | None = None
    function: Function | None = None

    def checked(self, field: str) -> Function:
        if self.type and self.type != "function":
            raise refusal(f"{field}.type", f"only functions are supported, not {self.type[:32]!r}")
        if self.function is None:
            raise refusal(f"{field}.function", "an object with a name is required")
        return self.function


ToolEntries = Annotated[list[ToolEntry], Meta(max_length=MAX_TOOLS)]


def to_tools(entries: Sequence[ToolEntry] | None) -> list[Tool]:
    return [_tool(entry, f"tools[{at}]") for at, entry in enumerate(entries or ())]


def to_calls(entries: Sequence[ToolEntry] | None, field: str) -> list[ToolCall]:
    return [_call(entry, f"{field}[{at}]") for at, entry in enumerate(entries or ())]


def _tool(entry: ToolEntry, field: str) -> Tool:
    function = entry.checked(field)
    parameters = function.parameters or {"type": "object", "properties": {}}
    text = json_text(parameters, f"{field}.function.parameters")
    return Tool(function.name, function.description or "", text, bool(function.strict))


def _call(entry: ToolEntry, field: str) -> ToolCall:
    function = entry.checked(field)
    arguments = json_text(function.arguments or {}, f"{field}.function.arguments")
    return ToolCall(entry.id or "", function.name, arguments)
