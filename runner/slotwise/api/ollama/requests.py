"""The bodies of requests. Nulls and unknown fields pass."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from slotwise.api.constraints import (
    JSON_MODE,
    Schema,
    at_temperature,
    one_of,
    only_one,
    regex,
    schema,
)
from slotwise.api.defaults import model_options
from slotwise.api.duration import seconds
from slotwise.api.parameters import Extras, Parameters, option_fields
from slotwise.api.refusals import lacking, refusal
from slotwise.api.scores import alternatives
from slotwise.api.tools import ToolEntries, to_calls
from slotwise.models.installed import Installed
from slotwise_protocol.request import Chat, Constraint, Count, Message, Options

_DEFAULTS = Options(temperature=0.8, top_k=40, top_p=0.9, min_p=0.0, keep=4, shift=True)


class RequestOptions(Parameters, kw_only=True):
    mirostat: float | None = None
    typical_p: float | None = None
    tfs_z: float | None = None
    regex: str | None = None
    choice: list[str] | None = None


class ChatMessage(Struct):
    role: Annotated[str, Meta(pattern=r"^[A-Za-z_]{1,32}\Z")]
    content: str | None = None
    thinking: str | None = None
    tool_calls: ToolEntries | None = None
    tool_call_id: str | None = None
    tool_name: str | None = None
    images: Any = None
    audio: Any = None

    def turn(self, field: str) -> Message:
        return Message(
            self.role.lower(),
            self.content or "",
            reasoning=self.thinking,
            tool_calls=to_calls(self.tool_calls, f"{field}.tool_calls"),
            tool_call_id=self.tool_call_id,
            name=self.tool_name,
        )


class Named(Struct):
    model: str | None = None
    name: str | None = None  # What older clients call it.


class PullRequest(Named):
    stream: bool | None = None


class ModelRequest(Extras, kw_only=True):
    model: str | None = None
    options: RequestOptions | None = None
    keep_alive: float | str | None = None

    @property
    def keep_alive_s(self) -> float | None:
        try:
            return None if self.keep_alive in (None, "") else seconds(self.keep_alive)
        except ValueError as error:
            raise refusal("keep_alive", str(error)) from None

    def options_for(self, model: Installed) -> Options:
        asked = option_fields(self.options or Extras(), "options.") | option_fields(self)
        return replace(_DEFAULTS, **model_options(model) | asked)


class TextRequest(ModelRequest, kw_only=True):
    stream: bool | None = None
    format: Schema = None
    regex: str | None = None
    choice: list[str] | None = None
    think: bool | Literal["low", "medium", "high", "max"] | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    tools: ToolEntries | None = None
    system: str | None = None
    images: Any = None

    def check(self) -> None:
        """Refuses what would change the answer if slotwise had it."""
        _refuse_set(self, "images")
        for name, neutral in (("mirostat", 0), ("typical_p", 1), ("tfs_z", 1)):
            if getattr(self.options, name, None) not in (None, neutral):
                raise refusal(f"options.{name}", f"slotwise supports only {neutral}")

    def options_for(self, model: Installed) -> Options:
        options = super().options_for(model)
        logprobs = alternatives(self.logprobs, self.top_logprobs)
        temperature = self.options.temperature if self.options else None
        constraint = at_temperature(self.constraint()[1], temperature)
        return replace(options, constraint=constraint, logprobs=logprobs)

    def constraint(self) -> tuple[str, Constraint | None]:
        if self.format and self.format != "json" and not isinstance(self.format, dict):
            raise refusal("format", 'it must be "json" or a JSON Schema object')
        options = self.options or RequestOptions()
        return only_one(
            {
                "format": JSON_MODE if self.format == "json" else schema(self.format, "format"),
                "regex": regex(self.regex),
                "choice": one_of(self.choice),
                "options.regex": regex(options.regex),
                "options.choice": one_of(options.choice),
            }
        )

    def chat(self, messages: list[Message]) -> Chat:
        if isinstance(self.think, str):
            return Chat(messages, think=True, reasoning_effort=self.think)
        return Chat(messages, think=self.think)


class GenerateRequest(TextRequest, kw_only=True):
    prompt: str | None = None
    raw: bool | None = None
    context: Annotated[list[Count], Meta(max_length=1 << 20)] | None = None
    suffix: Any = None
    template: Any = None
    messages: Any = None

    def check(self) -> None:
        super().check()
        _refuse_set(self, "suffix", "template", "tools")
        if self.messages and not self.prompt:
            raise refusal("messages", "send them to /api/chat, or give a prompt")
        if self.raw and (self.system or self.context):
            raise refusal("raw", "it cannot be used with system or context")


class ChatRequest(TextRequest, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(max_length=10_000)] | None = None
    prompt: Any = None

    def check(self) -> None:
        super().check()
        if self.prompt and not self.messages:
            raise refusal("prompt", "send it to /api/generate, or give messages")
        for index, message in enumerate(self.messages or ()):
            _refuse_set(message, "images", "audio", prefix=f"messages[{index}].")

    def turns(self) -> list[Message]:
        return [each.turn(f"messages[{at}]") for at, each in enumerate(self.messages or ())]


def _refuse_set(given: Struct, *names: str, prefix: str = "") -> None:
    for name in names:
        if getattr(given, name) not in (None, "", [], False):
            raise lacking(prefix + name)
