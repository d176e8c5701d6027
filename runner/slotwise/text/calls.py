"""How models write tool calls. One description gives a format's grammar and its parser.

A call is constrained from its trigger on, so the parser meets only what the grammar allows.
"""

import re
import string
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from hashlib import blake2b
from itertools import chain
from typing import NamedTuple

from slotwise.text import lark
from slotwise.text.arguments import Arguments, ArgumentSyntax, Fields
from slotwise.text.scanner import Scan, Scanner, Sink
from slotwise.text.xml_arguments import XmlSyntax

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
    # None if an answer has room for only one call.
    between: str | None
    start: str = ""
    end: str = ""
    syntax: ArgumentSyntax = ArgumentSyntax()  # noqa: RUF009 (it has no state)
    # Llama 3 mostly leaves its trigger out. Others do by mistake, which is read but never forced.
    bare: bool = False
    # A regex for what may stand between the name and `before_arguments`.
    after_name: str = ""
    # Misspellings of the trigger that count as it.
    aliases: tuple[str, ...] = ()
    # How an assistant's words are written before the trigger.
    preamble: str = "{}"

    def head(self, name: str) -> str:
        return self.before_name + name + self.before_arguments

    def write(self, name: str, arguments: str) -> str:
        call = self.head(name) + arguments + self.after_arguments
        return self.trigger + self.start + call + self.end

    @property
    def markup(self) -> str:
        """A text with every tag of the format."""
        return self.write("a", self.syntax.write("a", "a")) + (self.between or "")

    def openings(self, names: list[str]) -> Openings:
        in_text = dict.fromkeys((self.trigger, *self.aliases), "")
        # Calls that leave the trigger out, and their common misspellings.
        headless: dict[str, str] = {}
        for head in (self.head(name).rstrip() for name in names):
            if self._has_own_tag:
                in_text[head.lstrip()] = self.start + head
            elif "{" in self.before_name and not self.start:
                typed = head.replace("{", '{"type": "function", ')
                renamed = head.replace('"parameters":', '"arguments":')
                headless |= dict.fromkeys((head, typed, renamed), head)
        lead = (self.start + self.before_name).partition('"')[0]
        leads = names if not lead and isinstance(self.syntax, XmlSyntax) else [lead]
        in_thinking = {self.trigger + x: each for each in leads for x in (each, each.lstrip())}
        first = in_text | headless
        proper = list(first) if self.bare else [self.trigger]
        return Openings(_encoded(first), _encoded(in_text), _encoded(in_thinking), proper)

    def rule(self, name: str, arguments: Arguments) -> CallRule:
        """The grammar of one call to this tool."""
        expression, fields = self.syntax.rule(arguments)
        head, tail = lark.literal(self.head(name)), lark.literal(self.after_arguments)
        if self.after_name:
            rest = lark.regex(self.after_name + re.escape(self.before_arguments))
            head = f"{lark.literal(self.before_name + name)} {rest}"
        return CallRule(f"{head} {expression} {tail}", arguments.rules(), fields)

    def grammar(self, calls: list[CallRule], parallel: bool) -> str:
        """All that follows the trigger."""
        more = ""
        if parallel and self.between is not None:
            betweens = [self.between]
            if self.between.lstrip() == self.trigger:
                # Allow other spacing before the next call, or the model might stop without it.
                betweens = [spacing + self.trigger for spacing in ("", "\n", "\n\n")]
                betweens += [""] if self._has_own_tag else []
            more = f"({lark.any_of(betweens)} call)*"
        # A line break after a call must not commit the model to another.
        end = lark.literal(self.end) if self.end else r'"\n"?'
        return lark.grammar(
            f"{lark.literal(self.start)} call {more} {end}",
            f"call: {' | '.join(each.expression for each in calls)}",
            *dict.fromkeys(chain.from_iterable(each.rules for each in calls)),
        )

    def read(
        self, scanner: Scanner, fields: Mapping[str, Fields], begin: Callable[[str], Sink]
    ) -> Scan[None]:
        """`begin` gets each call's name, and gives the sink for its arguments as JSON."""
        lead = self.before_name
        while True:
            if lead:
                yield from scanner.until(lead.encode())
            name = yield from self._read_name(scanner)
            yield from self.syntax.read(scanner, fields[name], self.after_arguments, begin(name))
            lead = self.before_name or self.trigger

    def _read_name(self, scanner: Scanner) -> Scan[str]:
        if not self.before_arguments:
            return (yield from scanner.word_before(b"<", b"{")).decode()
        name = (yield from scanner.word(self.before_arguments.encode())).decode()
        return re.sub(f"{self.after_name}$", "", name)

    @property
    def _has_own_tag(self) -> bool:
        """Whether each call opens with a tag, which shows it to be one even with no trigger."""
        return self.before_name.lstrip().startswith("<")


def _encoded(openings: dict[str, str]) -> dict[bytes, bytes]:
    return {opening.encode(): meaning.encode() for opening, meaning in openings.items()}


def call_id(*origin: object) -> str:
    """Nine letters and digits that depend only on `origin`."""
    digest = blake2b(repr(origin).encode(), digest_size=9).digest()
    return "".join(_ID_CHARACTERS[byte % len(_ID_CHARACTERS)] for byte in digest)
