"""From a caller's Python values to checked ones, and to prompts. A refusal names the field."""

from collections.abc import AsyncIterable, Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import msgspec

from slotwise.request.defaults import NO_DEFAULTS, ModelDefaults
from slotwise.request.keywords import PromptKeywords, ToolLike
from slotwise.request.prompts import ChatMessage, FunctionSpec, build_prompt, read_chat
from slotwise.request.schemas import description, schema_text
from slotwise_protocol.errors import SlotwiseError, refusal
from slotwise_protocol.request import Message, Prompt, Tokens, Tool

PromptLike = str | Sequence[Mapping[str, Any] | Message] | Sequence[int] | Prompt

T = TypeVar("T")


class PromptReader:
    """A call's keywords, checked once and applied to any number of prompts."""

    def __init__(
        self, defaults: ModelDefaults = NO_DEFAULTS, has_template: bool = True, /, **keywords: Any
    ) -> None:
        if unknown := keywords.keys() - PromptKeywords.__annotations__:
            raise refusal(min(unknown), "there is no such keyword")
        given = {name: value for name, value in keywords.items() if value is not None}
        if (tools := given.get("tools")) is not None:
            if isinstance(tools, str | Mapping) or not isinstance(tools, Iterable):
                raise refusal("tools", "give a list of tools")
            given["tools"] = list(map(_tool, tools))
        self._build: Callable[[str | Prompt], Prompt] = lambda prompt: build_prompt(
            prompt, defaults, has_template, **given
        )
        if given.get("raw"):
            self._build("")  # refuses, ahead of any prompt, the keywords that need a chat

    def __call__(self, given: PromptLike) -> Prompt:
        prompt = self._build(_read(builtin(given)))
        return checked(prompt, type(prompt), "prompt")


def _read(given: object) -> str | Prompt:
    if isinstance(given, str | Prompt):
        return given
    if not isinstance(given, Sequence) or isinstance(given, bytes):
        kind = type(given).__name__
        raise refusal("prompt", f"give text, a list of messages or token ids, not {kind}")
    if given and isinstance(given[0], int):
        return Tokens(list(given))
    return read_chat(
        [m if isinstance(m, Message) else checked(m, ChatMessage, "messages") for m in given]
    )


def _tool(given: ToolLike) -> Tool:
    if isinstance(given, Tool):
        return given
    if isinstance(given, type):
        return Tool(given.__name__, description(given), schema_text(given, "tools"))
    flat = given.get("function", given) if isinstance(given, Mapping) else given
    return checked(flat, FunctionSpec, "tools").tool("tools")


def builtin(value: Any) -> Any:
    """numpy's scalars and arrays as Python's, within lists and dicts too."""
    if isinstance(value, dict):
        return {builtin(key): builtin(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [builtin(each) for each in value]
    return value.tolist() if hasattr(value, "tolist") else value


def check_many(items: object, field: str) -> None:
    """Iterating a dict or a data frame gives its column names, which would pass for prompts."""
    kind = type(items)
    if isinstance(items, Mapping) or hasattr(kind, "columns") or hasattr(kind, "column_names"):
        cause = f"give one column, as in data['question'], not a whole {kind.__name__}"
        raise refusal(field, cause)
    if isinstance(items, str | bytes) or not isinstance(items, Iterable | AsyncIterable):
        raise refusal(field, f"give an iterable of {field}, not {kind.__name__}")


def _encodable(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"a value of type {type(value).__name__} is unsupported")
    return value.tolist()


def checked(value: object, kind: type[T], field: str) -> T:
    """Goes by way of bytes, which checks structs too, and finds what the wire cannot carry."""
    try:
        return msgspec.msgpack.decode(msgspec.msgpack.encode(value, enc_hook=_encodable), type=kind)
    except msgspec.ValidationError as error:
        named = SlotwiseError.invalid(error)
        if named.field and named.field.startswith("["):
            named = named.renamed(field + named.field)
        raise (named if named.field else refusal(field, str(error))) from None
    except (TypeError, ValueError, OverflowError) as error:
        raise refusal(field, str(error)) from None
