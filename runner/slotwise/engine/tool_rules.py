"""Turns the tools that a request offers into one grammar for its calls, or refuses them."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from slotwise.engine.grammar import Grammar
from slotwise.text import lark, schema
from slotwise.text.arguments import Arguments
from slotwise.text.calls import CallFormat, CallRule, Openings
from slotwise.text.schema import Unenforceable
from slotwise.text.xml_arguments import Fields
from slotwise_protocol.messages import Reading
from slotwise_protocol.request import Tool

MAX_TOOLS = 256
MAX_TOOLS_BYTES = 512 << 10

# It raises Unenforceable.
Compile = Callable[[str], Grammar]


@dataclass(frozen=True, slots=True)
class Calls:
    format: CallFormat
    openings: Openings
    grammar: Grammar
    fields: dict[str, Fields]


class _Attempt(NamedTuple):
    tool: Tool
    ordered: bool
    lenient: bool


def compile_calls(reading: Reading, form: CallFormat, compile_: Compile) -> Calls:
    tools = reading.tools
    if len(tools) > MAX_TOOLS:
        raise Unenforceable(f"there are more than {MAX_TOOLS}")
    if sum(len(tool.parameters.encode()) for tool in tools) > MAX_TOOLS_BYTES:
        raise Unenforceable(f"their schemas are over the limit of {MAX_TOOLS_BYTES:,} bytes")
    ranged = schema.has_few_numbers(tool.parameters for tool in tools)

    def rule(index: int, attempt: _Attempt) -> CallRule:
        parameters = _parameters(attempt.tool)
        schema.narrow(parameters, ranged)
        arguments = Arguments(parameters, f"t{index}", attempt.ordered, attempt.lenient)
        with schema.checking_types():
            return form.rule(attempt.tool.name, arguments)

    def best_rule(index: int, tool: Tool) -> CallRule:
        try:
            _parameters(tool)
            for attempt in _attempts(tool, reading.named, compile_):
                try:
                    compile_(form.grammar([made := rule(index, attempt)], reading.parallel))
                    return made
                except Unenforceable as cause:
                    last = cause
            raise located(last, tool.parameters, compile_)
        except Unenforceable as cause:
            raise Unenforceable(f"{tool.name}: {cause}") from None

    try:
        firsts = (next(_attempts(tool, reading.named, compile_)) for tool in tools)
        rules = [rule(index, attempt) for index, attempt in enumerate(firsts)]
        grammar = compile_(form.grammar(rules, reading.parallel))
    except Unenforceable:
        rules = [best_rule(index, tool) for index, tool in enumerate(tools)]
        grammar = compile_(form.grammar(rules, reading.parallel))
    fields = {tool.name: each.fields for tool, each in zip(tools, rules, strict=True)}
    return Calls(form, form.openings(list(fields)), grammar, fields)


def schema_grammar(text: str) -> str:
    parsed = schema.parsed(text)
    schema.narrow(parsed, schema.has_few_numbers([text]))
    return lark.grammar(lark.json_value(parsed))


def located(cause: Unenforceable, text: str, compile_: Compile) -> Unenforceable:
    """The refusal of a schema, with the name of the property if one alone is at fault."""
    return Unenforceable(next(_drop_faults(schema.parsed(text), compile_), str(cause)))


def _attempts(tool: Tool, named: bool, compile_: Compile) -> Iterator[_Attempt]:
    """The ways to enforce a tool's schema, best first."""
    if tool.strict or named:
        for ordered in (True,) if tool.strict else (False, True):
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
