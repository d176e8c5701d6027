"""How models write tool calls. One description gives a format's grammar and its parser.

A call is constrained from its trigger on, so the parser meets only what the grammar allows.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from slotwise.text import lark, xml_arguments
from slotwise.text.scanner import Scan, Scanner, Sink
from slotwise.text.schema import Schema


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
    # Llama 3 mostly leaves its trigger out, so an answer that opens like a call is one.
    bare: bool = False
    xml: bool = False

    def head(self, name: str) -> str:
        return self.before_name + name + self.before_arguments

    def write(self, name: str, arguments: str) -> str:
        return self.trigger + self.start + self.head(name) + arguments + self.after_arguments

    def openings(self, names: list[str]) -> dict[bytes, bytes]:
        """The ways to open the calls, each with what it stands for after the trigger."""
        openings = {self.trigger: ""}
        for head in (self.head(name).rstrip() for name in names if self.bare):
            typed = head.replace("{", '{"type": "function", ')
            renamed = head.removesuffix('"parameters":') + '"arguments":'
            openings |= dict.fromkeys((head, typed, renamed), head)
        return {opening.encode(): meaning.encode() for opening, meaning in openings.items()}

    def rule(self, name: str, schema: Schema, lenient: bool) -> str:
        """The grammar of one call to this tool."""
        if not self.xml:
            arguments = lark.json_value(schema, lenient)
        else:
            arguments = xml_arguments.rule(schema, lenient)
        return f"{lark.literal(self.head(name))} {arguments} {lark.literal(self.after_arguments)}"

    def grammar(self, rules: list[str], parallel: bool) -> str:
        """All that follows the trigger."""
        more = f"({lark.literal(self.between)} call)*" if parallel else ""
        # A line break after a call must not commit the model to another.
        end = lark.literal(self.end) if self.end else r'"\n"?'
        return lark.grammar(
            f"{lark.literal(self.start)} call {more} {end}",
            f"call: {' | '.join(rules)}",
            xml_arguments.TEXT_RULE,
        )

    def read(
        self, scanner: Scanner, texts: Mapping[str, frozenset[str]], begin: Callable[[str], Sink]
    ) -> Scan[None]:
        """`begin` gets each call's name, and gives the sink for its arguments as JSON."""
        lead = self.start
        while True:
            if lead + self.before_name:
                yield from scanner.until((lead + self.before_name).encode())
            name = (yield from scanner.word(self.before_arguments.encode())).decode()
            if self.xml:
                yield from xml_arguments.read(scanner, texts[name], begin(name))
            else:
                yield from scanner.json_object(begin(name))
            lead = self.between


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


def format_in(rendered: str, name: str, key: str, value: str) -> CallFormat | None:
    """The format in which a template wrote a call with this one argument."""
    signs = "".join(rendered.split())
    for each in FORMATS:
        arguments = f"<parameter={key}>{value}" if each.xml else json.dumps({key: value})
        call = ("" if each.bare else each.trigger) + each.start + each.head(name) + arguments
        if "".join(call.split()) in signs:
            return each
    return None
