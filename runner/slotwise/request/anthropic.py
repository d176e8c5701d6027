"""The body of a request to Anthropic's Messages API, read as a chat, and of its errors."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from slotwise.request.defaults import ModelDefaults
from slotwise.request.openai import ConversationFields, Effort, Json, error_status, openai_dialect
from slotwise.request.options import json_schema, json_text
from slotwise.request.prompts import MAX_TOOLS, ContentPart, FunctionSpec, content_text
from slotwise_protocol.errors import SlotwiseError, refusal
from slotwise_protocol.request import Constraint, Count, Message, Options, Tool, ToolCall

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_BLOCK_TYPES = {
    "system": ("text",),
    "user": ("text", "tool_result"),
    "assistant": ("text", "thinking", "tool_use"),
}


class InputBlock(ContentPart):
    """It has the fields of every type, so that one of a type that we lack is refused by name."""

    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Any = None
    tool_use_id: str | None = None
    content: str | list[ContentPart] | dict[str, Any] | None = None
    is_error: bool | None = None

    def call(self, field: str) -> ToolCall:
        if not self.name:
            raise refusal(f"{field}.name", "a string is required")
        return ToolCall(self.id, self.name, json_text(self.input or {}, f"{field}.input"))

    def result(self, field: str) -> Message:
        if isinstance(self.content, dict):
            raise refusal(f"{field}.content", "a string or a list of text blocks is required")
        text = content_text(self.content, f"{field}.content")
        # Templates have no mark for a tool that failed.
        said = f"Error: {text}" if self.is_error else text
        return Message("tool", said, tool_call_id=self.tool_use_id)


class InputMessage(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[InputBlock]

    def messages(self, field: str) -> list[Message]:
        """Each result of a tool is a message of its own, before the user's words."""
        if isinstance(self.content, str):
            return [Message(self.role, self.content)]
        texts, thoughts, calls, results = [], [], [], []
        for at, block in enumerate(self.content):
            place = f"{field}.content[{at}]"
            if block.type not in (known := _BLOCK_TYPES[self.role]):
                cause = f"only {', '.join(known)} blocks are supported here"
                raise refusal(place, f"{cause}, not {block.type[:32]!r}")
            if block.type == "thinking":
                thoughts.append(block.thinking)
            elif block.type == "tool_use":
                calls.append(block.call(place))
            elif block.type == "tool_result":
                results.append(block.result(place))
            else:
                texts.append(block.checked(place))
        if len(calls) > MAX_TOOLS:
            raise refusal(f"{field}.content", f"a turn may have {MAX_TOOLS} calls")
        if results and not texts:
            return results
        return [*results, Message(self.role, "\n".join(texts), "\n".join(thoughts) or None, calls)]


class CustomTool(Struct):
    type: str | None = None
    name: Annotated[str, Meta(max_length=256)] = ""
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None
    input_examples: list[Any] | None = None

    def tool(self, field: str) -> Tool:
        if self.type and self.type != "custom":
            cause = f"only your own tools are supported, not {self.type[:32]!r}"
            raise refusal(f"{field}.type", cause)
        if self.input_schema is None:
            raise refusal(f"{field}.input_schema", "a JSON Schema is required")
        lines = [self.description] if self.description else []
        for example in self.input_examples or ():
            lines.append(f"Example: {json_text(example, f'{field}.input_examples')}")
        return FunctionSpec(self.name, "\n".join(lines), self.input_schema, self.strict).tool(field)


class ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(Struct):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Count | None = None


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(Struct):
    effort: Effort | None = None
    format: OutputFormat | None = None


class MessageFields(ConversationFields):
    dialect = openai_dialect(stop="stop_sequences")

    messages: list[InputMessage] | None = None
    system: str | list[ContentPart] | None = None
    stop_sequences: Any = None
    tools: Annotated[list[CustomTool], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: ToolChoice | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None
    # The name that output_config.format had as a beta.
    output_format: OutputFormat | None = None
    # These are here to be refused.
    container: Any = None
    mcp_servers: Any = None

    def options(self, defaults: ModelDefaults, max_tokens: int | None = None) -> Options:
        self.refuse_choices_and_scores()
        options = super().options(defaults, max_tokens)
        budget = self.thinking.budget_tokens if self.thinking else None
        return options if budget is None else replace(options, max_thinking=budget)

    def _messages(self) -> list[Message]:
        for name in ("container", "mcp_servers"):
            if getattr(self, name):
                raise SlotwiseError.unsupported(name)
        if not self.messages:
            raise refusal("messages", "at least one message is required")
        system = content_text(self.system, "system")
        messages = [Message("system", system)] if system else []
        for at, each in enumerate(self.messages):
            messages += each.messages(f"messages[{at}]")
        return messages

    def _tool_use(self) -> dict[str, Any]:
        choice = self.tool_choice or ToolChoice()
        if choice.type == "tool" and not choice.name:
            raise refusal("tool_choice.name", "a string is required")
        use = {
            "tools": [each.tool(f"tools[{at}]") for at, each in enumerate(self.tools or ())],
            "tool_choice": "required" if choice.type in ("any", "tool") else choice.type,
            "forced_tool": choice.name if choice.type == "tool" else None,
        }
        return use | {"parallel_tools": False} if choice.disable_parallel_tool_use else use

    def _effort(self) -> Effort | None:
        return self.output_config.effort if self.output_config else None

    def _own_switch(self) -> tuple[str, bool | None]:
        """Off unless it is asked for, as callers take the first block for the answer."""
        if self.thinking is None:
            return "thinking", False if self._effort() in (None, "none") else None
        return "thinking", {"enabled": True, "disabled": False}.get(self.thinking.type)

    def _constraints(self) -> dict[str, Constraint | None]:
        formats = {
            "output_config.format.schema": self.output_config and self.output_config.format,
            "output_format.schema": self.output_format,
        }
        own = {field: json_schema(each.schema, field) for field, each in formats.items() if each}
        return own | super()._constraints()


def error_body(error: SlotwiseError) -> Json:
    status = error_status(error)
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    detail = {"type": kind, "message": error.message, "param": error.field, "code": error.code}
    return {"type": "error", "error": detail}
