"""A model's chat template, rendered as Hugging Face's transformers renders it."""

import json
from collections.abc import Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from slotwise.text.sandbox import Sandbox, render_limited
from slotwise_protocol.errors import ErrorCode, SlotwiseError
from slotwise_protocol.request import Message

# A lone surrogate: no message can hold one, as the wire is UTF-8.
_HERE = "\udfff"
_MAX_ERROR_CHARACTERS = 1000


class ChatTemplate:
    """A missing or broken template fails each chat, not the load: text prompts still work."""

    def __init__(self, source: str | None, bos_token: str | None, eos_token: str | None) -> None:
        self._variables = {
            "bos_token": bos_token or "",
            "eos_token": eos_token or "",
            "tools": None,
            "documents": None,
        }
        self._template: Template | None = None
        self._defect = "this model has no chat template"
        if source:
            try:
                self._template = _sandbox().compile_limited(source)
            except Exception as error:
                self._defect = f"this model's chat template does not compile ({_words(error)})"

    def render(self, messages: Sequence[Message]) -> str:
        """Opens the assistant's turn, or leaves it open if the chat ends with one."""
        last = messages[-1]
        if last.role != "assistant":
            return self._render(messages, add_generation_prompt=True)
        text, rest = self.split(messages, len(messages) - 1)
        words = last.content.rstrip()
        trims = not rest.startswith(" ")
        return text.removesuffix(last.content[len(words) :]) if trims and words else text

    def split(self, messages: Sequence[Message], index: int) -> tuple[str, str]:
        """Renders a chat and cuts it where one message's content ends, adding a space there."""
        marked = list(messages)
        role = marked[index].role
        # The space shows whether the template trims its messages.
        marked[index] = Message(role, f"{marked[index].content}{_HERE} ")
        text = self._render(marked, add_generation_prompt=marked[-1].role != "assistant")
        before, found, after = text.rpartition(_HERE)
        if not found:
            raise _failure(f"the chat template leaves out the last {role} message")
        return before, after

    def _render(self, messages: Sequence[Message], add_generation_prompt: bool) -> str:
        if self._template is None:
            raise _failure(f"{self._defect}: send a text prompt, or use an instruct model")
        variables = {
            **self._variables,
            "messages": [{"role": each.role, "content": each.content} for each in messages],
            "add_generation_prompt": add_generation_prompt,
        }
        try:
            return render_limited(self._template, variables)
        except Exception as error:
            raise _failure(f"the chat template failed: {_words(error)}") from None


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for training. Its body renders as it is."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _sandbox() -> Sandbox:
    sandbox = Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation])
    sandbox.filters["tojson"] = _tojson
    sandbox.globals["raise_exception"] = _raise_exception
    sandbox.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return sandbox


def _tojson(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _raise_exception(message: object) -> NoReturn:
    raise TemplateError(str(message))


def _words(error: Exception) -> str:
    """An error may quote a whole message, with marks in it that the wire cannot carry."""
    words = str(error)[:_MAX_ERROR_CHARACTERS] or type(error).__name__
    return words.encode(errors="ignore").decode()


def _failure(message: str) -> SlotwiseError:
    return SlotwiseError(ErrorCode.TEMPLATE_ERROR, message, "prompt")
