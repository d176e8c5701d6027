"""Turns a request's constraint and tools into grammars, or refuses them. It runs at intake."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache

from slotwise.llama.grammar import Grammars, regex_rule
from slotwise.llama.tokenizer import Tokenizer
from slotwise.text import lark, schema, xml_arguments
from slotwise.text.calls import CallFormat
from slotwise.text.chat import ChatFormat
from slotwise.text.schema import Unenforceable
from slotwise.text.thinking import Tags
from slotwise.worker.labels import Labels
from slotwise_protocol.errors import SlotwiseError
from slotwise_protocol.messages import Reading, Thinking
from slotwise_protocol.request import Constraint, JsonSchema, OneOf, Regex, Tool

MAX_REGEX_BYTES = 16 << 10
MAX_CHOICES = 10_000
MAX_TOOLS = 256
MAX_TOOLS_BYTES = 512 << 10
_CACHED = 64
_MAX_ERROR_CHARACTERS = 300


@dataclass(frozen=True, slots=True)
class Calls:
    format: CallFormat
    openings: dict[bytes, bytes]
    grammar: str
    text_keys: dict[str, frozenset[str]]


@dataclass(frozen=True, slots=True)
class Rules:
    """What an answer may be, and how to read it. Equal requests share one."""

    # Control tokens that are part of a tag, and so are read as their text.
    tag_tokens: frozenset[int]
    tags: Tags | None
    thinking: Thinking
    calls: Calls | None
    # The grammars that the answer may follow from its start, and the labels that it may be.
    answers: tuple[str, ...]
    labels: Labels | None
    grammars: Grammars | None

    @property
    def bound(self) -> bool:
        return bool(self.answers or self.labels)


class Rulebook:
    def __init__(self, tokenizer: Tokenizer, chat_format: ChatFormat) -> None:
        self._tokenizer = tokenizer
        self._format = chat_format
        self.rules = lru_cache(_CACHED)(self._rules)
        self._calls = lru_cache(_CACHED)(self._offered)

    def _rules(self, constraint: Constraint | None, reading: Reading | None) -> Rules | None:
        if constraint is None and reading is None:
            return None
        reading = reading or Reading()
        answers, calls, labels = [], None, None
        with _refusing("constraint"):
            if isinstance(constraint, OneOf):
                labels = Labels(self._tokenizer, _within_limits(constraint.choices))
            elif constraint is not None:
                answers.append(self._checked(lark.grammar(_rule(constraint))))
        if reading.tools:
            with _refusing("tools"):
                calls = self._calls(reading.tools, reading.parallel)
            opening = lark.grammar(lark.any_of(each.decode() for each in calls.openings))
            if reading.required:
                answers, labels = [opening], None
            elif constraint is not None:
                answers.append(opening)
        tags, thinking = self._format.tags, reading.thinking
        guided = answers or calls or (labels and thinking != "none")
        grammars = self._grammars if guided else None
        return Rules(self._tag_tokens, tags, thinking, calls, tuple(answers), labels, grammars)

    def _offered(self, tools: tuple[Tool, ...], parallel: bool) -> Calls:
        if len(tools) > MAX_TOOLS:
            raise Unenforceable(f"there are more than {MAX_TOOLS}")
        if sum(len(tool.parameters.encode()) for tool in tools) > MAX_TOOLS_BYTES:
            raise Unenforceable(f"their schemas are over the limit of {MAX_TOOLS_BYTES:,} bytes")
        form, rules, text_keys = self._format.calls, [], {}
        ranged = schema.has_few_numbers(tool.parameters for tool in tools)
        for tool in tools:
            try:
                rule, parameters = self._call_rule(tool, ranged)
            except Unenforceable as cause:
                raise Unenforceable(f"{tool.name}: {cause}") from None
            rules.append(rule)
            text_keys[tool.name] = xml_arguments.text_keys(parameters)
        grammar = self._checked(form.grammar(rules, parallel))
        return Calls(form, form.openings(list(text_keys)), grammar, text_keys)

    def _call_rule(self, tool: Tool, ranged: bool) -> tuple[str, schema.Schema]:
        """A tool that is not strict gets as much of its schema as can be enforced."""
        form, parameters = self._format.calls, schema.parsed(tool.parameters)
        if parameters.setdefault("type", "object") != "object":
            raise Unenforceable('the type of its parameters must be "object"')
        schema.close_if_bare(parameters)
        with suppress(*() if tool.strict else (Unenforceable,)):
            schema.narrow(parameters, ranged)
            rule = form.rule(tool.name, parameters, lenient=not tool.strict)
            self._checked(form.grammar([rule], parallel=False), keep=False)
            return rule, parameters
        parameters = {"type": "object"}
        return form.rule(tool.name, parameters, lenient=False), parameters

    def _checked(self, source: str, keep: bool = True) -> str:
        if fault := self._grammars.fault(source, keep):
            raise Unenforceable(_plainly(fault, in_schema="%json" in source))
        return source

    @cached_property
    def _tag_tokens(self) -> frozenset[int]:
        form = self._format.calls
        tags = (*(self._format.tags or ()), form.write("a", "") + form.between)
        tokens = {token for tag in tags for token in self._tokenizer.encode(tag)}
        return frozenset(token for token in tokens if not self._tokenizer.piece(token))

    @cached_property
    def _grammars(self) -> Grammars:
        """It takes a second and 60 MB for a large vocabulary, so it waits until it is needed."""
        return Grammars(self._tokenizer, self._tag_tokens)


def _rule(constraint: JsonSchema | Regex) -> str:
    if isinstance(constraint, JsonSchema):
        parsed = schema.parsed(constraint.schema)
        schema.narrow(parsed, schema.has_few_numbers([constraint.schema]))
        return lark.json_value(parsed)
    pattern = constraint.pattern
    if len(pattern.encode()) > MAX_REGEX_BYTES:
        raise Unenforceable(f"the regex is over the limit of {MAX_REGEX_BYTES:,} bytes")
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:
        raise Unenforceable("the regex ends in a lone backslash")
    return regex_rule(pattern)


def _within_limits(choices: tuple[str, ...]) -> tuple[str, ...]:
    if not 0 < len(choices) <= MAX_CHOICES:
        raise Unenforceable(f"there must be 1 to {MAX_CHOICES:,} choices")
    if sum(len(choice.encode()) for choice in choices) > schema.MAX_BYTES:
        raise Unenforceable(f"the choices are over the limit of {schema.MAX_BYTES:,} bytes")
    return choices


def _plainly(fault: str, in_schema: bool) -> str:
    """llguidance's words, without the grammar that it quotes and the options that we lack."""
    fault = re.split(r"\n +\d+ \||\n<non-verbose/>|\. Enable '", fault)[0]
    fault = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", fault)
    fault = re.sub(r"Unimplemented keys: \[(.*)\]", r"\1 cannot be enforced", fault)
    if fault.startswith("oneOf"):
        return "oneOf cannot be enforced unless its branches plainly exclude each other: use anyOf"
    if fault.startswith("fuel exhausted"):
        return "it is too complex to compile: simplify its patterns, lengths or multipleOf"
    if fault.startswith("NoExtension"):
        return "no answer can satisfy it"
    keyword = "pattern: " if in_schema and re.search("regex (parse|/|is)", fault, re.I) else ""
    return keyword + " ".join(fault.split())[:_MAX_ERROR_CHARACTERS]


@contextmanager
def _refusing(field: str) -> Iterator[None]:
    try:
        yield
    except Unenforceable as cause:
        raise SlotwiseError.refusal(field, str(cause)) from None
