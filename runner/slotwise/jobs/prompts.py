"""From a row to its prompt."""

from typing import Any

import msgspec
from msgspec.structs import replace

from slotwise.client import prompts as client
from slotwise.jobs.chaining import earlier_error
from slotwise.jobs.recipe import Recipe
from slotwise.jobs.rows import Row, RowError
from slotwise.jobs.template import Template, listing
from slotwise_protocol.errors import SlotwiseError
from slotwise_protocol.request import Chat, Message, Text

RowPrompt = str | Chat | Text


_values = msgspec.json.Decoder(float_hook=float)
_to_prompt = client.Prompter(has_template=True)


class Prompter:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._template = None if recipe.prompt is None else Template(recipe.prompt)
        self.wanted_columns = self._template.columns if self._template else {"prompt", "messages"}

    def __call__(self, row: Row) -> RowPrompt:
        if row.broken:
            raise RowError("broken_row", row.broken)
        if error := earlier_error(row):
            raise RowError("failed_earlier", error)
        try:
            content = self._template.render(row) if self._template else _own_prompt(row)
            return self._text(content) if isinstance(content, str) else self._chat(content)
        except (msgspec.DecodeError, RecursionError) as error:
            raise RowError("bad_column", f"a value cannot be read: {error}") from None

    def _text(self, text: str) -> RowPrompt:
        if not text.strip():
            raise RowError("bad_column", "the prompt is empty")
        if self._recipe.raw:
            return Text(text)
        if self._recipe.system is None and self._recipe.think is None:
            return text
        return self._chat(Chat([Message("user", text)]))

    def _chat(self, chat: Chat) -> Chat:
        if self._recipe.raw:
            raise RowError("bad_column", "--raw needs text, and this row holds messages")
        messages = chat.messages
        if self._recipe.system is not None and messages[0].role != "system":
            messages = [Message("system", self._recipe.system), *messages]
        return replace(chat, messages=messages, think=self._recipe.think)


def _own_prompt(row: Row) -> str | Chat:
    for name in ("messages", "prompt"):
        value = _values.decode(row.columns.get(name, b"null"))
        if isinstance(value, list):
            return _own_chat(value)
        if name == "messages" and isinstance(value, str) and value.lstrip().startswith("["):
            return _own_chat(_values.decode(value))  # a table's cell holds JSON as text
        if name == "prompt" and isinstance(value, str):
            return value
        if value not in (None, ""):
            wanted = "text" if name == "prompt" else "a list of messages"
            raise RowError("bad_column", f"`{name}` must be {wanted}")
    raise RowError(
        "missing_column",
        f"no value for `prompt` or `messages` ({listing(row)}); "
        "--prompt '{{name}}' takes any column",
    )


def _own_chat(turns: list[Any]) -> Chat:
    try:
        chat = _to_prompt([_without_nulls(turn) for turn in turns])
    except SlotwiseError as error:
        raise RowError("bad_column", error.message) from None
    if not isinstance(chat, Chat):
        raise RowError("bad_column", "a list must hold messages, not numbers")
    return chat


def _without_nulls(value: Any) -> Any:
    """Parquet gives every object the keys of all the others, as nulls. Arguments are data."""
    if isinstance(value, dict):
        kept = {name: each for name, each in value.items() if each is not None}
        return {k: v if k == "arguments" else _without_nulls(v) for k, v in kept.items()}
    return [_without_nulls(each) for each in value] if isinstance(value, list) else value
