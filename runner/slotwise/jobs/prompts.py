"""From a row to its prompt."""

import re
from typing import Any, Self

import jinja2
import jinja2.meta
import jinja2.nodes
import msgspec
from jinja2.sandbox import ImmutableSandboxedEnvironment
from msgspec.structs import replace

from slotwise.jobs.chaining import earlier_error
from slotwise.jobs.recipe import Recipe
from slotwise.jobs.rows import Row, RowError, refusal
from slotwise_protocol.errors import SlotwiseError
from slotwise_protocol.request import Chat, Message, Text

RowPrompt = str | Chat | Text


class _Number(float):
    """Prints as it was written: a price of 1.10 keeps its zero."""

    def __new__(cls, text: str) -> Self:
        return super().__new__(cls, text)

    def __init__(self, text: str) -> None:
        self._text = text

    def __repr__(self) -> str:
        return self._text


_values = msgspec.json.Decoder(float_hook=_Number)


class Prompter:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._template = None if recipe.prompt is None else _compile(recipe.prompt)
        self.wanted_columns = {"prompt", "messages"}
        if self._template and recipe.prompt:
            tree = self._template.environment.parse(recipe.prompt)
            keys = (item.arg for item in tree.find_all(jinja2.nodes.Getitem))
            names = {str(key.value) for key in keys if isinstance(key, jinja2.nodes.Const)}
            self.wanted_columns = jinja2.meta.find_undeclared_variables(tree) | names

    def __call__(self, row: Row) -> RowPrompt:
        if row.broken:
            raise RowError("broken_row", row.broken)
        if error := earlier_error(row):
            raise RowError("failed_earlier", error)
        try:
            content = _render(self._template, row) if self._template else _own_prompt(row)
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
        f"no value for `prompt` or `messages` ({_listing(row)}); "
        "--prompt '{{name}}' takes any column",
    )


def _own_chat(turns: list[Any]) -> Chat:
    # Parquet gives every message the keys of all the others, as nulls.
    turns = [
        {k: v for k, v in turn.items() if v is not None} if isinstance(turn, dict) else turn
        for turn in turns
    ]
    try:
        chat = msgspec.convert({"messages": turns}, Chat)
    except msgspec.ValidationError as error:
        raise RowError("bad_column", SlotwiseError.invalid(error).message) from None
    for index, turn in enumerate(turns):
        if "content" not in turn and "tool_calls" not in turn:
            raise RowError("bad_column", f"messages[{index}] has no `content`")
    return chat


def _compile(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        undefined=jinja2.StrictUndefined, keep_trailing_newline=True, finalize=_printed
    )
    environment.globals.clear()  # or a missing column named `range` would print a function
    try:
        template = environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise refusal(
            f"--prompt is not a valid template: {error.message} "
            "(a column with spaces in its name is {{columns['first name']}})"
        ) from None
    slip = re.search(r"\{\w+\}", source)
    if slip and not jinja2.meta.find_undeclared_variables(environment.parse(source)):
        raise refusal(f"--prompt uses no column: write {{{slip[0]}}}, not {slip[0]}")
    return template


def _printed(value: Any) -> Any:
    if value is None:
        raise ValueError("it prints a value that is null")
    if isinstance(value, str | float | jinja2.Undefined):
        return value
    return msgspec.json.encode(value, enc_hook=_number).decode()


def _number(value: object) -> msgspec.Raw:
    if not isinstance(value, _Number):
        raise TypeError(f"it prints a {type(value).__name__}, which is not data")
    return msgspec.Raw(repr(value))


def _render(template: jinja2.Template, row: Row) -> str:
    columns = {name: _values.decode(raw) for name, raw in row.columns.items()}
    try:
        return template.render({"columns": columns} | columns)
    except jinja2.UndefinedError as error:
        raise RowError("missing_column", f"--prompt: {error} ({_listing(row)})") from None
    except Exception as error:  # an expression can raise whatever Python can
        raise RowError("bad_column", f"--prompt: {error}") from None


def _listing(row: Row) -> str:
    names = ", ".join(map(repr, row.columns)) or "no columns"
    return f"the row has {names[:200]}"
