"""From a row to its prompt."""

import re
from typing import Any, Self

import jinja2
import jinja2.meta
import msgspec
from jinja2.sandbox import ImmutableSandboxedEnvironment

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

    def __call__(self, row: Row) -> RowPrompt:
        if row.broken:
            raise RowError("broken_line", row.broken)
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
        return text if self._recipe.system is None else self._chat(Chat([Message("user", text)]))

    def _chat(self, chat: Chat) -> Chat:
        if self._recipe.raw:
            raise RowError("bad_column", "--raw needs text, and this row holds messages")
        if self._recipe.system is None or chat.messages[0].role == "system":
            return chat
        return Chat([Message("system", self._recipe.system), *chat.messages])


def _own_prompt(row: Row) -> str | Chat:
    for name in ("messages", "prompt"):
        value = _values.decode(row.columns.get(name, b"null"))
        if isinstance(value, list):
            try:
                return msgspec.convert({"messages": value}, Chat)
            except msgspec.ValidationError as error:
                raise RowError("bad_column", SlotwiseError.invalid(error).message) from None
        if name == "prompt" and isinstance(value, str):
            return value
        if value is not None:
            wanted = "text" if name == "prompt" else "a list of messages"
            raise RowError("bad_column", f"`{name}` must be {wanted}")
    raise RowError(
        "missing_column",
        f"no value for `prompt` or `messages` ({_listing(row)}); "
        "--prompt '{{name}}' takes any column",
    )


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
