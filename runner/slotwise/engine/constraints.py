"""Turns a request's constraint and tools into grammars, or refuses them. It runs at intake."""

import json
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from msgspec.structs import replace

from slotwise.engine.backend import Tokenizer
from slotwise.engine.grammar import Grammar, GrammarCompiler
from slotwise.engine.labels import Labels
from slotwise.text import lark, schema
from slotwise.text.arguments import Fields
from slotwise.text.bounds import unbounded_regex, unbounded_schema
from slotwise.text.calls import CallFormat, CallRule, Openings
from slotwise.text.chat import ChatFormat
from slotwise.text.schema import Unenforceable
from slotwise.text.thinking import ChannelTags, Tags
from slotwise_protocol.errors import Problem, SlotwiseError
from slotwise_protocol.messages import Reading, Thinking
from slotwise_protocol.request import Constraint, JsonSchema, OneOf, Regex, Tool

MAX_REGEX_BYTES = 16 << 10
MAX_CHOICES = 10_000
COMPILE_LIMIT_S = 5.0
# Of the grammars that all requests hold together. Compiled, that is about 500 MB.
MAX_HELD_SOURCE_BYTES = 8 << 20
_CACHED = 64
_MAX_ERROR_CHARACTERS = 300
MAX_TOOLS = 256
MAX_TOOLS_BYTES = 512 << 10

# It raises Unenforceable.
Compile = Callable[[str], Grammar]


@dataclass(frozen=True, slots=True)
class ToolGrammar:
    format: CallFormat
    openings: Openings
    grammar: Grammar
    fields: dict[str, Fields]


@dataclass(frozen=True, slots=True)
class OutputRules:
    """What an answer may be, and how to read it. Equal requests share one."""

    # Control tokens that are part of a tag, and so are read as their text.
    tag_tokens: frozenset[int]
    # None unless the prompt is a chat that has tags to read.
    tags: Tags | None
    thinking: Thinking
    calls: ToolGrammar | None
    # Whether the answer must be calls.
    required: bool
    # The grammars that the answer may follow from its start, and the labels that it may be.
    answers: tuple[Grammar, ...]
    labels: Labels | None
    # By name, the grammars of the markup around the thinking, where the model is held to it.
    literals: dict[str, Grammar]
    # The tokens that end the thinking, and those of markup that an answer must not have.
    closing: tuple[int, ...]
    markup_tokens: tuple[int, ...]
    # If bounds are to be reported: for each grammar that bounds a string, the same without.
    unbounded: dict[Grammar, Grammar]

    @property
    def bound(self) -> bool:
        return bool(self.answers or self.labels or self.required)


class ConstraintCompiler:
    """Threads may share it."""

    def __init__(self, tokenizer: Tokenizer, chat_format: ChatFormat) -> None:
        self._tokenizer = tokenizer
        self._format = chat_format
        self._cached = lru_cache(_CACHED)(self._rules_or_problem)
        self._calls = lru_cache(_CACHED)(self._offered)
        self._grammars: GrammarCompiler | None = None
        self._indexing = threading.Lock()

    def rules(
        self, constraint: Constraint | None, reading: Reading | None, reports_bounds: bool = False
    ) -> OutputRules | None:
        """All is compiled here, and a request holds what it needs until it ends."""
        if constraint is None and reading is None:
            return None
        rules = self._cached(constraint, reading, reports_bounds)
        if isinstance(rules, Problem):
            raise SlotwiseError.of(rules)
        calls = [rules.calls.grammar] if rules.calls else []
        for grammar in (*rules.answers, *calls, *rules.unbounded.values()):
            grammar.refresh()
        return rules

    def make_room(self) -> bool:
        """Whether there is memory for more grammars, once those that are only cached are gone."""
        if self._is_full():
            self._cached.cache_clear()
            self._calls.cache_clear()
        return not self._is_full()

    def _is_full(self) -> bool:
        return self._grammars is not None and self._grammars.source_bytes > MAX_HELD_SOURCE_BYTES

    def _rules_or_problem(
        self, constraint: Constraint | None, reading: Reading | None, reports_bounds: bool
    ) -> OutputRules | Problem:
        """A refusal is cached too, as every row of a job may bring the same bad schema."""
        try:
            return self._rules(constraint, reading, reports_bounds)
        except SlotwiseError as refusal:
            return refusal.problem

    def _rules(
        self, constraint: Constraint | None, reading: Reading | None, reports_bounds: bool
    ) -> OutputRules:
        tags, reading = self._format.tags if reading else None, reading or Reading()
        answers, labels, calls = [], None, None
        unbounded: dict[Grammar, Grammar] = {}
        if isinstance(constraint, OneOf):
            labels = Labels(self._tokenizer, _within_limits(constraint.choices))
        elif constraint is not None:
            with self._compiling("constraint") as compile_:
                answers.append(_compiled(constraint, compile_))
            if reports_bounds:
                unbounded |= self._unbounded_answer(answers[0], constraint)
        bound = reading.required or constraint is not None
        if reading.tools:
            calls = self._calls(offer := replace(reading, thinking="none", required=False))
            if reports_bounds:
                unbounded |= self._unbounded_calls(calls.grammar, offer)
            if reading.required:
                answers, labels = [], None
            # With channels, a call begins in a header and never in the answer.
            if bound and not isinstance(tags, ChannelTags):
                answers.append(self._literal(*calls.openings.proper))
        texts = tags.literals(bound and reading.thinking != "none") if tags else {}
        closing = self._tokenizer.encode(tags.before_close + tags.close) if tags else []
        strays = map(self._tokenizer.encode, tags.strays if tags else ())
        return OutputRules(
            tag_tokens=self._tag_tokens,
            tags=tags,
            thinking=reading.thinking,
            calls=calls,
            required=reading.required,
            answers=tuple(answers),
            labels=labels,
            literals={name: self._literal(*each) for name, each in texts.items()},
            closing=tuple(closing),
            markup_tokens=tuple(tokens[0] for tokens in strays if len(tokens) == 1),
            unbounded=unbounded,
        )

    def _unbounded_answer(
        self, grammar: Grammar, rule: JsonSchema | Regex
    ) -> dict[Grammar, Grammar]:
        """Empty if it has no bound, or cannot do without: lengths may part a oneOf's branches."""
        with suppress(SlotwiseError), self._compiling("constraint") as compile_:
            if isinstance(rule, Regex):
                free: JsonSchema | Regex = Regex(unbounded_regex(rule.pattern))
            else:
                free = JsonSchema(unbounded_schema(rule.schema))
            if free != rule:
                return {grammar: _compiled(free, compile_)}
        return {}

    def _unbounded_calls(self, grammar: Grammar, offer: Reading) -> dict[Grammar, Grammar]:
        with suppress(SlotwiseError, Unenforceable):
            tools = tuple(
                replace(t, parameters=unbounded_schema(t.parameters)) for t in offer.tools
            )
            if tools != offer.tools:
                return {grammar: self._calls(replace(offer, tools=tools)).grammar}
        return {}

    def _offered(self, reading: Reading) -> ToolGrammar:
        with self._compiling("tools") as compile_:
            return compile_calls(reading, self._format.calls, compile_)

    def _literal(self, *texts: str) -> Grammar:
        return self._indexed().grammar(lark.grammar(lark.any_of(texts)))

    @contextmanager
    def _compiling(self, field: str) -> Iterator[Compile]:
        """Gives a way to compile in limited time, and turns a failure into a refusal."""
        grammars = self._indexed()
        deadline = time.thread_time() + COMPILE_LIMIT_S

        def compile_(source: str) -> Grammar:
            if time.thread_time() > deadline:
                cause = f"it takes over {COMPILE_LIMIT_S:g} s to compile: simplify its patterns"
                raise SlotwiseError.refusal(field, cause)
            grammar = grammars.grammar(source)
            if grammar.fault:
                raise Unenforceable(_plainly(grammar.fault, in_schema="%json" in source))
            return grammar

        try:
            yield compile_
        except Unenforceable as cause:
            raise SlotwiseError.refusal(field, str(cause)) from None

    @cached_property
    def _tag_tokens(self) -> frozenset[int]:
        texts = [self._format.calls.markup]
        if tags := self._format.tags:
            texts += tags.open, tags.close, *tags.strays
        tokens = {token for text in texts for token in self._tokenizer.encode(text)}
        return frozenset(token for token in tokens if not self._tokenizer.piece(token))

    def _indexed(self) -> GrammarCompiler:
        """It takes a second and 60 MB for a large vocabulary, so it waits until it is needed."""
        with self._indexing:
            self._grammars = self._grammars or GrammarCompiler(self._tokenizer, self._tag_tokens)
            return self._grammars


def _compiled(constraint: JsonSchema | Regex, compile_: Compile) -> Grammar:
    if isinstance(constraint, Regex):
        return compile_(_regex_grammar(constraint.pattern))
    try:
        return compile_(schema_grammar(constraint.schema))
    except Unenforceable as cause:
        raise located(cause, constraint.schema, compile_) from None


def _regex_grammar(pattern: str) -> str:
    if len(pattern.encode()) > MAX_REGEX_BYTES:
        raise Unenforceable(f"the regex is over the limit of {MAX_REGEX_BYTES:,} bytes")
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:
        raise Unenforceable("the regex ends in a lone backslash")
    return lark.grammar(lark.regex(pattern))


def _within_limits(choices: tuple[str, ...]) -> tuple[str, ...]:
    if not 0 < len(choices) <= MAX_CHOICES:
        raise SlotwiseError.refusal("constraint", f"there must be 1 to {MAX_CHOICES:,} choices")
    if sum(len(choice.encode()) for choice in choices) > schema.MAX_BYTES:
        cause = f"the choices are over the limit of {schema.MAX_BYTES:,} bytes"
        raise SlotwiseError.refusal("constraint", cause)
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
    if keyword:
        # The pattern that it quotes is our rewriting of the user's.
        fault = fault.rpartition("\nerror: ")[2]
    return keyword + " ".join(fault.split())[:_MAX_ERROR_CHARACTERS]


class _Attempt(NamedTuple):
    tool: Tool
    ordered: bool
    lenient: bool


def compile_calls(reading: Reading, form: CallFormat, compile_: Compile) -> ToolGrammar:
    tools = reading.tools
    if len(tools) > MAX_TOOLS:
        raise Unenforceable(f"there are more than {MAX_TOOLS}")
    if sum(len(tool.parameters.encode()) for tool in tools) > MAX_TOOLS_BYTES:
        raise Unenforceable(f"their schemas are over the limit of {MAX_TOOLS_BYTES:,} bytes")
    ranged = schema.has_few_numbers(tool.parameters for tool in tools)

    def rule(index: int, attempt: _Attempt) -> CallRule:
        parameters = _parameters(attempt.tool)
        schema.narrow(parameters, ranged)
        arguments = form.syntax.builder(parameters, f"t{index}", attempt.ordered, attempt.lenient)
        with schema.checking_types():
            return form.rule(attempt.tool.name, arguments)

    def attempts(tool: Tool) -> Iterator[_Attempt]:
        in_order = tool.strict and form.syntax.keeps_order
        return _attempts(tool, tool.strict or reading.named, in_order, compile_)

    def best_rule(index: int, tool: Tool) -> CallRule:
        try:
            _parameters(tool)
            for attempt in attempts(tool):
                try:
                    compile_(form.grammar([made := rule(index, attempt)], reading.parallel))
                    return made
                except Unenforceable as cause:
                    last = cause
            raise located(last, tool.parameters, compile_)
        except Unenforceable as cause:
            raise Unenforceable(f"{tool.name}: {cause}") from None

    try:
        firsts = (next(attempts(tool)) for tool in tools)
        rules = [rule(index, attempt) for index, attempt in enumerate(firsts)]
        grammar = compile_(form.grammar(rules, reading.parallel))
    except Unenforceable:
        rules = [best_rule(index, tool) for index, tool in enumerate(tools)]
        grammar = compile_(form.grammar(rules, reading.parallel))
    fields = {tool.name: each.fields for tool, each in zip(tools, rules, strict=True)}
    return ToolGrammar(form, form.openings(list(fields)), grammar, fields)


def schema_grammar(text: str) -> str:
    parsed = schema.parsed(text)
    schema.narrow(parsed, schema.has_few_numbers([text]))
    return lark.grammar(lark.json_value(parsed))


def located(cause: Unenforceable, text: str, compile_: Compile) -> Unenforceable:
    """The refusal of a schema, with the name of the property if one alone is at fault."""
    return Unenforceable(next(_drop_faults(schema.parsed(text), compile_), str(cause)))


def _attempts(tool: Tool, exact: bool, in_order: bool, compile_: Compile) -> Iterator[_Attempt]:
    """The ways to enforce a tool's schema, best first."""
    if exact:
        for ordered in (True,) if in_order else (False, True):
            yield _Attempt(tool, ordered, lenient=False)
        return
    yield _Attempt(tool, ordered=False, lenient=True)
    parameters = _parameters(tool)
    list(_drop_faults(parameters, compile_))
    text = json.dumps(parameters, ensure_ascii=False, separators=(",", ":"))
    for ordered in False, True:
        yield _Attempt(replace(tool, parameters=text), ordered, lenient=True)
    anything = replace(tool, parameters='{"additionalProperties":true}')
    yield _Attempt(anything, ordered=False, lenient=True)


def _drop_faults(parsed: schema.Schema, compile_: Compile) -> Iterator[str]:
    return schema.drop_faults(parsed, lambda text: compile_(schema_grammar(text)))


def _parameters(tool: Tool) -> schema.Schema:
    parameters = schema.parsed(tool.parameters)
    if parameters.setdefault("type", "object") != "object":
        raise Unenforceable('the type of its parameters must be "object"')
    schema.close_if_bare(parameters)
    return parameters
