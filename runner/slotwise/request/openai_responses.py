"""The body of a request to OpenAI's Responses API, read as a chat."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from slotwise.request.defaults import ModelDefaults
from slotwise.request.openai import ConversationFields, Effort, openai_dialect
from slotwise.request.options import JSON_MODE, json_schema, json_text
from slotwise.request.prompts import (
    MAX_MESSAGES,
    MAX_TOOLS,
    ContentPart,
    FunctionSpec,
    content_text,
)
from slotwise_protocol.errors import SlotwiseError, refusal
from slotwise_protocol.request import Constraint, Message, Options, Tool, ToolCall

_NOT_STORED = "responses are not stored here: send the whole conversation in `input`"
_TEXT_PARTS = ("input_text", "output_text", "reasoning_text", "summary_text", "text")


class InputPart(ContentPart):
    refusal: str | None = None

    def checked(self, field: str) -> str:
        if self.type == "refusal":
            return self.refusal or ""
        kind = "text" if self.type in _TEXT_PARTS else self.type
        return ContentPart(kind, self.text).checked(field)


class InputItem(Struct):
    """It has the fields of every type, so that one of a type that we lack is refused by name."""

    type: str | None = None
    id: str | None = None
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: str | list[InputPart] | None = None
    summary: list[InputPart] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: Any = None
    output: str | list[InputPart] | dict[str, Any] | None = None

    def message(self, field: str) -> Message:
        match self.type or ("item_reference" if self.id and not self.role else "message"):
            case "message":
                if self.role is None:
                    raise refusal(f"{field}.role", "a message needs one")
                role = "system" if self.role == "developer" else self.role
                return Message(role, _text(self.content, f"{field}.content"))
            case "reasoning":
                name = "content" if self.content else "summary"
                thinking = _text(self.content or self.summary or "", f"{field}.{name}")
                if self.encrypted_content and not thinking:
                    cause = "only the server that encrypted this reasoning can read it"
                    raise refusal(f"{field}.encrypted_content", cause)
                return Message("assistant", reasoning=thinking or None)
            case "function_call":
                if not self.name:
                    raise refusal(f"{field}.name", "a string is required")
                arguments = json_text(self.arguments or {}, f"{field}.arguments")
                call = ToolCall(self.call_id or "", self.name, arguments)
                return Message("assistant", tool_calls=[call])
            case "function_call_output":
                result = _text(self.output, f"{field}.output")
                return Message("tool", result, tool_call_id=self.call_id)
            case "item_reference":
                raise refusal(field, _NOT_STORED)
            case other:
                cause = f"only messages, reasoning and function calls are read, not {other[:32]!r}"
                raise refusal(f"{field}.type", cause)


def _text(content: object, field: str) -> str:
    if not isinstance(content, str | list):
        raise refusal(field, "a string or a list of text parts is required")
    return content_text(content, field)


class FunctionTool(Struct):
    """As it is declared or chosen. Other types of tool have no name."""

    type: str = "function"
    name: Annotated[str, Meta(max_length=256)] = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def tool(self, field: str) -> Tool:
        if self.type != "function":
            raise refusal(f"{field}.type", f"only functions are supported, not {self.type[:32]!r}")
        if not self.name:
            raise refusal(f"{field}.name", "a string is required")
        return FunctionSpec(self.name, self.description, self.parameters, self.strict).tool(field)


FunctionTools = Annotated[list[FunctionTool], Meta(max_length=MAX_TOOLS)]


class ChosenTools(FunctionTool):
    """One function, or with the type `allowed_tools` those that may be called."""

    mode: Literal["auto", "required"] = "auto"
    tools: FunctionTools = []


class TextFormat(Struct):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    schema: dict[str, Any] | None = None


class TextConfig(Struct):
    format: TextFormat | None = None
    verbosity: str | None = None


class ReasoningConfig(Struct):
    effort: Effort | None = None


class ResponseFields(ConversationFields):
    dialect = openai_dialect(max_tokens="max_output_tokens")
    messages_field = "input"
    effort_field = "reasoning.effort"

    input: str | Annotated[list[InputItem], Meta(max_length=MAX_MESSAGES)] | None = None
    instructions: str | None = None
    max_output_tokens: Any = None
    tools: FunctionTools | None = None
    tool_choice: Literal["auto", "none", "required"] | ChosenTools | None = None
    text: TextConfig | None = None
    reasoning: ReasoningConfig | None = None
    truncation: Literal["auto", "disabled"] | None = None
    metadata: dict[str, str] | None = None
    include: list[str] | None = None
    # These are here to be refused.
    previous_response_id: Any = None
    conversation: Any = None
    background: Any = None
    prompt: Any = None
    moderation: Any = None
    system: Any = None
    messages: Any = None

    def options(self, defaults: ModelDefaults, max_tokens: int | None = None) -> Options:
        self.refuse_choices_and_scores()
        if "message.output_text.logprobs" in (self.include or ()):
            raise refusal("include", "only /v1/chat/completions gives log-probabilities")
        if self.text and self.text.verbosity not in (None, "medium"):
            raise SlotwiseError.unsupported("text.verbosity")
        options = super().options(defaults, max_tokens)
        return replace(options, truncate=True) if self.truncation == "auto" else options

    def _refuse_storage(self) -> None:
        for name in ("previous_response_id", "conversation"):
            if getattr(self, name):
                raise refusal(name, _NOT_STORED)
        if self.background:
            raise refusal("background", "responses are not stored here: use the Batch API")
        if self.prompt:
            raise refusal("prompt", "prompts are not stored here: send its text in `input`")
        if self.moderation:
            raise SlotwiseError.unsupported("moderation")

    def spellings(self) -> dict[str, str]:
        return super().spellings() | {"messages": "input"}

    def declared_tools(self) -> list[Tool]:
        return [each.tool(f"tools[{at}]") for at, each in enumerate(self.tools or ())]

    def _messages(self) -> list[Message]:
        self._refuse_storage()
        for name, place in ("system", "instructions"), ("messages", "input"):
            if getattr(self, name):
                raise refusal(name, f"the Responses API takes it as `{place}`")
        if not self.input:
            raise refusal("input", "some text, or a list of at least one item, is required")
        messages = [Message("system", self.instructions)] if self.instructions else []
        if isinstance(self.input, str):
            return [*messages, Message("user", self.input)]
        for at, item in enumerate(self.input):
            _add(messages, item.message(f"input[{at}]"))
        return messages

    def _tool_use(self) -> dict[str, Any]:
        tools, choice = self.declared_tools(), self.tool_choice
        if not isinstance(choice, ChosenTools):
            return {"tools": tools, "tool_choice": choice or "auto"}
        if choice.type != "allowed_tools":
            forced = choice.tool("tool_choice").name
            return {"tools": tools, "tool_choice": "required", "forced_tool": forced}
        named = {tool.name for tool in tools}
        for at, each in enumerate(choice.tools):
            if each.tool(field := f"tool_choice.tools[{at}]").name not in named:
                raise refusal(field, f"{each.name!r} is not among the tools")
        allowed = {each.name for each in choice.tools}
        return {"tools": [t for t in tools if t.name in allowed], "tool_choice": choice.mode}

    def _effort(self) -> Effort | None:
        return self.reasoning.effort if self.reasoning else None

    def _constraints(self) -> dict[str, Constraint | None]:
        form = self.text and self.text.format
        if not form or form.type == "text":
            return super()._constraints()
        if form.type == "json_object":
            return {"text.format": JSON_MODE} | super()._constraints()
        if form.schema is None:
            raise refusal("text.format.schema", "a JSON Schema is required")
        schema = json_schema(form.schema, "text.format.schema")
        return {"text.format.schema": schema} | super()._constraints()


def _add(messages: list[Message], new: Message) -> None:
    """A turn's reasoning, text and calls are separate items, and one message to a template."""
    last = messages[-1] if messages else None
    is_same_turn = last and last.role == new.role == "assistant" and not new.reasoning
    if not (last and is_same_turn) or (last.content and new.content):
        messages.append(new)
    elif len(calls := last.tool_calls + new.tool_calls) > MAX_TOOLS:
        raise refusal("input", f"a turn may have {MAX_TOOLS} calls")
    else:
        messages[-1] = replace(last, content=last.content or new.content, tool_calls=calls)
