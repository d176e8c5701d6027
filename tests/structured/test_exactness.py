"""Patterns, constants, numbers and classes, under sampling that leans towards their edges."""

import datetime as dt
import json
import random
import re
from decimal import Decimal
from typing import Annotated

import msgspec
import pydantic
import pytest

import slotwise
from slotwise import SlotwiseError
from tests.structured.schemas import number, record, text

WILD = {"seed": 0, "n": 8, "max_tokens": 120, "top_k": 0, "min_p": 0, "top_p": 1, "temperature": 2}
ESCAPES = {ord("\\"): 50, ord('"'): 100}
BRIEF = dict.fromkeys(b'",]}', 5)
ATOMS = r"""
    [^"] [^\\] [^\\/:*?"<>|] [\x00-\x1f] [^"\n] [^\]"] [\s\S] [^\S"] [^\W] [\x00-!] \s \S \W \D .
    ([\x00-\x0f]|[\x10-\x1f]) (\n|[^"\n]) \[ \\ " \t a
""".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def model(tiny_model):
    with slotwise.open(tiny_model(), threads=1, slots=8, kv_tokens=4096, ctx=2048) as model:
        yield model


def stopped(model, schema, bias):
    answer = model.generate("a", schema=schema, logit_bias=bias, length_at_bounds=False, **WILD)
    choices = [choice for choice in answer.choices if choice.finish_reason == "stop"]
    assert choices, schema
    return [choice.parsed for choice in choices]


def test_random_patterns_hold_when_sampling_leans_towards_escapes(model):
    rng = random.Random(0)
    for first in ATOMS:
        pattern = f"^{first}{rng.choice(['', '{2}', '{1,3}'])}{rng.choice(ATOMS)}$"
        keyed = {"type": "object", "patternProperties": {pattern: {"const": 1}}}
        keyed |= {"additionalProperties": False, "minProperties": 1}
        texts = stopped(model, text(pattern=pattern), ESCAPES)
        texts += stopped(model, text(pattern=pattern), {ord("\\"): 100})
        texts += [key for each in stopped(model, keyed, ESCAPES | {ord("}"): 100}) for key in each]
        assert [each for each in texts if not re.search(pattern, each, re.A)] == [], pattern


@pytest.mark.parametrize("value", ["a\b\f\n\r\t\x80", 0.999999999999999, 1e-22, -123456789.123456])
def test_a_constant_is_exact(model, value):
    assert set(stopped(model, {"const": value}, {})) == {value}


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"const": "a\x01b"}, "const has the control character U.0001"),
        ({"enum": [{"k": ["\x7f"]}]}, "enum has the control character U.007F"),
        ({"const": 0.9999999999999999}, "const has 0.9999999999999999"),
        ({"enum": [[123456789.12345679]]}, "enum has 123456789.12345679"),
        ({"const": [2**53 + 1]}, "const has a number beyond"),
        *((text(pattern=f"a{each}b"), "pattern cannot") for each in ("\x01", r"\u0001", r"\v")),
        ({"patternProperties": {r"\x{1f}": {}}}, "patternProperties cannot"),
        (dict[float, int], "keys must be"),
        (pydantic.RootModel[dict[float, int]], "propertyNames"),
    ],
)
def test_what_would_be_altered_is_refused(model, schema, words):
    with pytest.raises(SlotwiseError, match=words):
        model.generate("a", schema=schema)


@pytest.mark.parametrize("kind", ["number", "integer", ["integer", "number"]])
def test_an_unbounded_number_fits_a_double(model, kind):
    bias = {**dict.fromkeys(b"123456789eE", 12), ord("."): -100}
    values = stopped(model, {"type": "array", "items": {"type": kind}, "maxItems": 1}, bias)
    assert 10**14 < max(abs(value) for each in values for value in each) < 2**53


def test_a_thousand_numbers_still_compile(model):
    schema = record(**{f"n{index}": number() for index in range(1000)})
    assert model.generate("a", schema=schema, max_tokens=4).text == '{"n0'


def test_a_long_bound_is_rounded_inward(model):
    schema = record(x=number(minimum=0.9, maximum=0.9999999999999999))
    bias = {ord("}"): 100, ord("1"): 80, ord("9"): 50}
    assert all(0.9 <= each["x"] < 1 for each in stopped(model, schema, bias))


@pytest.mark.parametrize("parameters", [None, {}, {"type": "object", "properties": {}}])
def test_a_tool_without_parameters_gets_no_arguments(model, parameters):
    tool = {"name": "now"} | ({} if parameters is None else {"parameters": parameters})
    answer = model.generate("a", tools=[tool], forced_tool="now", logit_bias=ESCAPES, **WILD)
    assert [json.loads(each.tool_calls[0].arguments) for each in answer.choices] == [{}] * 8


class Sale(msgspec.Struct, tag=True):
    value: Decimal


class Visit(msgspec.Struct, tag=True):
    value: tuple[dt.datetime | None, dt.time]


@pytest.mark.parametrize(
    "kind",
    [
        dt.datetime,
        Annotated[dt.datetime, msgspec.Meta(tz=False)],
        dt.timedelta,
        bytes,
        Sale | Visit,
        pydantic.RootModel[list[Decimal]],
        Annotated[dict[int, Decimal], msgspec.Meta(min_length=1)],
        pydantic.RootModel[Annotated[dict[int, bool], pydantic.Field(min_length=1)]],
    ],
    ids=str,
)
def test_a_class_parses_every_answer_that_stops(model, kind):
    assert len(stopped(model, kind, BRIEF)) >= 4
