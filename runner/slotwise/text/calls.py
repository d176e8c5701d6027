"""How models write tool calls. One description gives a format's grammar and its parser.

A call is constrained from its trigger on, so the parser meets only what the grammar allows.
"""

import json
import string
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from hashlib import blake2b
from itertools import chain
from typing import NamedTuple

from slotwise.text import lark, xml_arguments
from slotwise.text.arguments import Arguments
from slotwise.text.scanner import Scan, Scanner, Sink
from slotwise.text.xml_arguments import Fields

_ID_CHARACTERS = string.ascii_letters + string.digits


class Openings(NamedTuple):
    """Texts that begin a tool call, each with what it stands for after the trigger."""

    # At the start of an answer, however they are spaced.
    first: dict[bytes, bytes]
    in_text: dict[bytes, bytes]
    # A model may forget to close its thinking. But it may also only mention the trigger there.
    in_thinking: dict[bytes, bytes]
    # Those that an answer must start with if a call is required.
    proper: list[str]


class CallRule(NamedTuple):
    expression: str
    rules: list[str]
    fields: Fields


@dataclass(frozen=True, slots=True)
class CallFormat:
    """trigger, start, a call, then `between` and a call any number of times, then `end`."""

    trigger: str
    before_name: str
    before_arguments: str
    after_arguments: str
    between: str
    start: str = ""
    end: str = ""
    # Llama 3 mostly leaves its trigger out. Others do by mistake, which is read but never forced.
    bare: bool = False
    xml: bool = False

    def head(self, name: str) -> str:
        return self.before_name + name + self.before_arguments

    def write(self, name: str, arguments: str) -> str:
        return self.trigger + self.start + self.head(name) + arguments + self.after_arguments

    def openings(self, names: list[str]) -> Openings:
        in_text = {self.trigger: ""}
        # Calls that leave the trigger out, and their common misspellings.
        headless: dict[str, str] = {}
        for head in (self.head(name).rstrip() for name in names):
            if self.xml:
                in_text[head.lstrip()] = head
            elif self.before_name and not self.start:
                typed = head.replace("{", '{"type": "function", ')
                renamed = head.replace('"parameters":', '"arguments":')
                headless |= dict.fromkeys((head, typed, renamed), head)
        lead = (self.start + self.before_name).partition('"')[0]
        in_thinking = {self.trigger + each: lead for each in (lead, lead.lstrip())}
        first = in_text | headless
        proper = list(first) if self.bare else [self.trigger]
        return Openings(_encoded(first), _encoded(in_text), _encoded(in_thinking), proper)

    def rule(self, name: str, arguments: Arguments) -> CallRule:
        """The grammar of one call to this tool."""
        if not self.xml or not (made := xml_arguments.rule(arguments)):
            as_json = arguments.value(arguments.root)
            made = rf'{as_json} "\n"' if self.xml else as_json, {}
        expression, fields = made
        head, tail = lark.literal(self.head(name)), lark.literal(self.after_arguments)
        return CallRule(f"{head} {expression} {tail}", arguments.rules(), fields)

    def grammar(self, calls: list[CallRule], parallel: bool) -> str:
        """All that follows the trigger."""
        betweens = [self.between]
        if self.between.startswith("\n"):
            # Allow other spacing before the next call, or the model might stop without making it.
            betweens += [self.trigger, f"\n{self.between}"]
            if self.xml:
                betweens.append("")
        more = f"({lark.any_of(betweens)} call)*" if parallel else ""
        # A line break after a call must not commit the model to another.
        end = lark.literal(self.end) if self.end else r'"\n"?'
        return lark.grammar(
            f"{lark.literal(self.start)} call {more} {end}",
            f"call: {' | '.join(each.expression for each in calls)}",
            *dict.fromkeys(chain.from_iterable(each.rules for each in calls)),
            xml_arguments.TEXT_RULE,
        )

    def read(
        self, scanner: Scanner, fields: Mapping[str, Fields], begin: Callable[[str], Sink]
    ) -> Scan[None]:
        """`begin` gets each call's name, and gives the sink for its arguments as JSON."""
        lead = self.before_name
        while True:
            if lead:
                yield from scanner.until(lead.encode())
            name = (yield from scanner.word(self.before_arguments.encode())).decode()
            if self.xml:
                yield from xml_arguments.read(scanner, fields[name], begin(name))
            else:
                yield from scanner.json_object(begin(name))
            lead = self.before_name or self.between


def _encoded(openings: dict[str, str]) -> dict[bytes, bytes]:
    return {opening.encode(): meaning.encode() for opening, meaning in openings.items()}


_NAME, _ARGUMENTS = '{"name": "', '", "arguments": '

HERMES = CallFormat("<tool_call>", f"\n{_NAME}", _ARGUMENTS, "}\n</tool_call>", "\n<tool_call>")
FORMATS = (
    HERMES,
    # Qwen3-Coder and Qwen3.5.
    CallFormat(
        "<tool_call>", "\n<function=", ">\n", "</function>\n</tool_call>", "\n<tool_call>", xml=True
    ),
    # Mistral, up to Nemo and since.
    CallFormat("[TOOL_CALLS]", _NAME, _ARGUMENTS, "}", ", ", start="[", end="]"),
    CallFormat("[TOOL_CALLS]", "", "[ARGS]", "", "[TOOL_CALLS]"),
    CallFormat("<|python_tag|>", _NAME, '", "parameters": ', "}", "; ", bare=True),
)


def call_id(*origin: object) -> str:
    """Nine letters and digits that depend only on `origin`."""
    digest = blake2b(repr(origin).encode(), digest_size=9).digest()
    return "".join(_ID_CHARACTERS[byte % len(_ID_CHARACTERS)] for byte in digest)


def format_in(rendered: str, name: str, key: str, value: str) -> CallFormat | None:
    """The format in which a template wrote a call with this one argument."""
    unspaced = "".join(rendered.split())
    for each in FORMATS:
        arguments = f"<parameter={key}>{value}" if each.xml else json.dumps({key: value})
        call = ("" if each.bare else each.trigger) + each.start + each.head(name) + arguments
        if "".join(call.split()) in unspaced:
            return each
    return None
