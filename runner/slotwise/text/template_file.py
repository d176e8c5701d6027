"""Reads the file that replaces a model's chat template, and refuses one that cannot work."""

import os
import re
from pathlib import Path

import msgspec

from slotwise.text.chat import ChatFormat
from slotwise.text.template import template_sandbox
from slotwise_protocol.errors import SlotwiseError
from slotwise_protocol.request import Chat, Message

# It reaches a runner as JSON in one argument of a command, and Linux allows those 128 KiB.
MAX_TEMPLATE_BYTES = 120_000
_MAX_FILE_BYTES = 16 << 20
# Jinja's own braces are followed by {, % or #.
_JSON_START = re.compile(r'\s*\{\s*["}]')


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


class _Config(msgspec.Struct):
    """tokenizer_config.json, or chat_template.json."""

    chat_template: str | list[_NamedTemplate] | None = None


def read_template(file: str | os.PathLike[str]) -> str:
    path = Path(file)
    try:
        with path.expanduser().open("rb") as stream:
            data = stream.read(_MAX_FILE_BYTES + 1)
        if len(data) > _MAX_FILE_BYTES:
            raise _refusal(path, f"is too large: the limit is {_MAX_FILE_BYTES >> 20} MiB")
        text = data.decode("utf-8-sig")
    except OSError as error:
        raise _refusal(path, f"cannot be read: {error.strerror}") from None
    except UnicodeError:
        raise _refusal(path, "is not UTF-8 text") from None
    source = _in_config(path, text) if _JSON_START.match(text) else text
    # Jinja reads every kind of line break alike, so they are all one template to a job too.
    source = re.sub(r"\r\n?", "\n", source)
    if len(msgspec.json.encode(source)) > MAX_TEMPLATE_BYTES:
        raise _refusal(path, f"is too large: the limit is {MAX_TEMPLATE_BYTES:,} bytes")
    _check(path, source)
    return source


def _in_config(path: Path, text: str) -> str:
    try:
        found = msgspec.json.decode(text, type=_Config).chat_template
    except (ValueError, RecursionError) as error:
        raise _refusal(path, f"is not understood ({error})") from None
    if isinstance(found, list):
        found = next((each.template for each in found if each.name == "default"), None)
    if not found:
        advice = "Newer models keep theirs in chat_template.jinja"
        raise _refusal(path, f"has no default chat_template. {advice}")
    return found


def _check(path: Path, source: str) -> None:
    if not source.strip():
        raise _refusal(path, "is empty")
    try:
        template_sandbox().compile_limited(source)
    except Exception as error:
        line = f", on line {number}" if (number := getattr(error, "lineno", None)) else ""
        raise _refusal(path, f"is not a Jinja template: {error}{line}") from None
    question = Message("user", "Is this shown?")
    try:
        prompt = ChatFormat(source, "<s>", "</s>").render(Chat([question]))
    except SlotwiseError as error:
        raise _refusal(path, f"cannot render a chat of one message: {error.message}") from None
    if question.content not in prompt:
        raise _refusal(path, "leaves out the user's message. A chat template prints `messages`")


def _refusal(path: Path, complaint: str) -> SlotwiseError:
    return SlotwiseError.refusal("chat_template", f"{str(path)[:200]} {complaint}")
