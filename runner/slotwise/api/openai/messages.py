"""OpenAI's messages, as the chat that a template renders."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from slotwise.api.defaults import with_model_messages
from slotwise.api.openai.refusals import lacking, refusal
from slotwise.models.installed import Installed
from slotwise_protocol.request import Chat, Message

MAX_MESSAGES = 10_000


class Part(Struct):
    type: str
    text: str | None = None


class ChatMessage(Struct):
    role: Annotated[str, Meta(pattern=r"^[a-z_]{1,32}\Z")]
    content: str | list[Part] | None = None
    tool_calls: Any = None
    function_call: Any = None
    audio: Any = None
    images: Any = None


def to_chat(model: Installed, messages: list[ChatMessage]) -> Chat:
    own = [_message(message, f"messages[{at}]") for at, message in enumerate(messages)]
    chat = Chat(with_model_messages(model, own))
    if not own or len(chat.messages) > MAX_MESSAGES:
        raise refusal("messages", f"1 to {MAX_MESSAGES:,} messages are required")
    return chat


def check_ending(chat: Chat, opens_answer: bool | None, continues: bool | None) -> None:
    """vLLM's two switches pass when they say what happens anyway."""
    continued = chat.messages[-1].role == "assistant"
    rule = "a final assistant message is always continued, and any other is always answered"
    if opens_answer is continued:
        raise refusal("add_generation_prompt", rule)
    if continues is (not continued):
        raise refusal("continue_final_message", rule)


def _message(message: ChatMessage, field: str) -> Message:
    for name in ("tool_calls", "function_call", "audio", "images"):
        if getattr(message, name):
            raise lacking(f"{field}.{name}")
    content = message.content or ""
    if isinstance(content, list):
        texts = (_text(part, f"{field}.content[{at}]") for at, part in enumerate(content))
        content = "\n".join(texts)
    # Few templates know the developer role, and those that do read a system message as it.
    return Message("system" if message.role == "developer" else message.role, content)


def _text(part: Part, field: str) -> str:
    if part.type != "text":
        raise refusal(field, f"only text parts are supported, not {part.type[:32]!r}")
    if part.text is None:
        raise refusal(f"{field}.text", "a string is required")
    return part.text
