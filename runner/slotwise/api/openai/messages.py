"""OpenAI's messages, tools and thinking switches, as the chat that a template renders."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from slotwise.api.defaults import with_model_messages
from slotwise.api.openai.fields import Fields
from slotwise.api.refusals import lacking, refusal
from slotwise.api.tools import ToolEntries, ToolEntry, to_calls, to_tools
from slotwise.models.installed import Installed
from slotwise_protocol.request import Chat, Message

MAX_MESSAGES = 10_000
# What templates call the switch.
_SWITCHES = ("enable_thinking", "thinking")

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Part(Struct):
    type: str
    text: str | None = None


class ChatMessage(Struct):
    role: Annotated[str, Meta(pattern=r"^[a-z_]{1,32}\Z")]
    content: str | list[Part] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: ToolEntries | None = None
    tool_call_id: str | None = None
    name: str | None = None
    refusal: str | None = None
    function_call: Any = None
    audio: Any = None
    images: Any = None


class ChatFields(Fields):
    messages: list[ChatMessage] | None = None
    system: str | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    tools: ToolEntries | None = None
    tool_choice: Literal["auto", "none", "required"] | ToolEntry | None = None
    parallel_tool_calls: bool | None = None

    reasoning_effort: Effort | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    think: bool | None = None

    def chat(self, model: Installed) -> Chat:
        own = [_message(each, f"messages[{at}]") for at, each in enumerate(self.messages or ())]
        messages = with_model_messages(model, own, self.system)
        if not own or len(messages) > MAX_MESSAGES:
            raise refusal("messages", f"1 to {MAX_MESSAGES:,} messages are required")
        self._check_ending(messages[-1].is_continued)
        choice, forced = self.tool_choice or "auto", None
        if isinstance(choice, ToolEntry):
            forced, choice = choice.checked("tool_choice").name, "required"
        _, think = self._switch()
        return Chat(
            messages,
            tools=to_tools(self.tools),
            tool_choice=choice,
            forced_tool=forced,
            parallel_tools=self.parallel_tool_calls is not False,
            think=think,
            reasoning_effort=self.reasoning_effort if think and self._effort_thinks else None,
        )

    def spellings(self) -> dict[str, str]:
        return super().spellings() | {"think": self._switch()[0]}

    @property
    def _effort_thinks(self) -> bool | None:
        return None if self.reasoning_effort is None else self.reasoning_effort != "none"

    def _switch(self) -> tuple[str, bool | None]:
        """Whether to think, and the field that says so. The first that is set wins."""
        switches: dict[str, bool | None] = {}
        for name, value in (self.chat_template_kwargs or {}).items():
            field = f"chat_template_kwargs.{name[:64]}"
            if value is not None and name not in _SWITCHES:
                raise lacking(field)
            if not isinstance(value, bool | None):
                raise refusal(field, "true or false is required")
            switches[field] = value
        switches |= {"think": self.think, "reasoning_effort": self._effort_thinks}
        return next((pair for pair in switches.items() if pair[1] is not None), ("think", None))

    def _check_ending(self, continued: bool) -> None:
        """vLLM's two switches pass when they say what happens anyway."""
        rule = "a final assistant message is always continued, and any other is always answered"
        if self.add_generation_prompt is continued:
            raise refusal("add_generation_prompt", rule)
        if self.continue_final_message is (not continued):
            raise refusal("continue_final_message", rule)


def _message(message: ChatMessage, field: str) -> Message:
    for name in ("function_call", "audio", "images"):
        if getattr(message, name):
            raise lacking(f"{field}.{name}")
    if message.content is None and message.role in ("user", "system", "developer"):
        raise refusal(f"{field}.content", "a string or a list of parts is required")
    content = message.content or message.refusal or ""
    if isinstance(content, list):
        texts = (_text(part, f"{field}.content[{at}]") for at, part in enumerate(content))
        content = "\n".join(texts)
    return Message(
        # Few templates know the developer role, and those that do read a system message as it.
        "system" if message.role == "developer" else message.role,
        content,
        reasoning=message.reasoning or message.reasoning_content,
        tool_calls=to_calls(message.tool_calls, f"{field}.tool_calls"),
        tool_call_id=message.tool_call_id,
        name=message.name,
    )


def _text(part: Part, field: str) -> str:
    if part.type != "text":
        raise refusal(field, f"only text parts are supported, not {part.type[:32]!r}")
    if part.text is None:
        raise refusal(f"{field}.text", "a string is required")
    return part.text
