"""The bodies of requests. Nulls and unknown fields pass."""

from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import replace

from slotwise.api.defaults import model_options
from slotwise.api.duration import seconds
from slotwise.api.parameters import Extras, Parameters, option_fields
from slotwise.models.installed import Installed
from slotwise_protocol.errors import ErrorCode, SlotwiseError
from slotwise_protocol.request import Count, Message, Options

_DEFAULTS = Options(temperature=0.8, top_k=40, top_p=0.9, min_p=0.0, keep=4, shift=True)


class RequestOptions(Parameters, kw_only=True):
    mirostat: float | None = None
    typical_p: float | None = None
    tfs_z: float | None = None


class ChatMessage(Struct):
    role: Annotated[str, Meta(pattern=r"^[A-Za-z_]{1,32}\Z")]
    content: str | None = None
    images: Any = None
    tool_calls: Any = None


class Named(Struct):
    model: str | None = None
    name: str | None = None  # What older clients call it.


class PullRequest(Named):
    stream: bool | None = None


class TextRequest(Extras, kw_only=True):
    model: str | None = None
    stream: bool | None = None
    options: RequestOptions | None = None
    keep_alive: float | str | None = None
    format: Any = None
    think: Any = None
    tools: Any = None
    images: Any = None
    logprobs: Any = None
    top_logprobs: Any = None

    def check(self) -> None:
        """Refuses what would change the answer if slotwise had it."""
        _refuse_set(self, "format", "think", "tools", "images", "logprobs", "top_logprobs")
        for name, neutral in (("mirostat", 0), ("typical_p", 1), ("tfs_z", 1)):
            if getattr(self.options, name, None) not in (None, neutral):
                raise refusal(f"options.{name}", f"slotwise supports only {neutral}")

    @property
    def keep_alive_s(self) -> float | None:
        try:
            return None if self.keep_alive in (None, "") else seconds(self.keep_alive)
        except ValueError as error:
            raise refusal("keep_alive", str(error)) from None

    def options_for(self, model: Installed) -> Options:
        asked = option_fields(self.options or Extras(), "options.") | option_fields(self)
        return replace(_DEFAULTS, **model_options(model) | asked)


class GenerateRequest(TextRequest, kw_only=True):
    prompt: str | None = None
    system: str | None = None
    raw: bool | None = None
    context: Annotated[list[Count], Meta(max_length=1 << 20)] | None = None
    suffix: Any = None
    template: Any = None

    def check(self) -> None:
        super().check()
        _refuse_set(self, "suffix", "template")
        if self.raw and (self.system or self.context):
            raise refusal("raw", "it cannot be used with system or context")


class ChatRequest(TextRequest, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(max_length=10_000)] | None = None

    def check(self) -> None:
        super().check()
        for index, message in enumerate(self.messages or ()):
            _refuse_set(message, "images", "tool_calls", prefix=f"messages[{index}].")

    def turns(self) -> list[Message]:
        return [Message(each.role.lower(), each.content or "") for each in self.messages or ()]


def refusal(field: str, cause: str) -> SlotwiseError:
    return SlotwiseError(ErrorCode.INVALID_REQUEST, f"{field}: {cause}", field)


def _refuse_set(given: Struct, *names: str, prefix: str = "") -> None:
    for name in names:
        if getattr(given, name) not in (None, "", [], False):
            raise refusal(prefix + name, "slotwise does not support it")
