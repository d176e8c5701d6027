"""Whose loops are ended."""

import pytest

from slotwise.engine.core.loops import LOOP_TOKENS
from slotwise.engine.loop_policy import loop_tokens
from slotwise_protocol.messages import Accepted, Reading
from slotwise_protocol.request import JsonSchema, Options, Regex, Tool

GRID = '{"minItems": 8, "items": {"minItems":8}}'


def length(prompt_tokens=1, reading=None, **options):
    accepted = Accepted(0, [0] * prompt_tokens, 0, 8192, 0, reading=reading)
    return loop_tokens(Options(**options), accepted)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"shift": True},
        {"constraint": JsonSchema('{"minItems": 5, "maxItems": 500, "minLength": 0}')},
        {"constraint": Regex(r"(\d{4},)+")},
    ],
)
def test_a_loop_ends_by_default(fields):
    assert length(**fields) == LOOP_TOKENS
    assert length(**fields, stop_loops=False) is None


@pytest.mark.parametrize(
    "fields",
    [
        {"max_tokens": 5000},
        {"ignore_eos": True},
        {"constraint": JsonSchema(GRID)},
        {"constraint": Regex("(0,){2000}")},
        {"reading": Reading(tools=(Tool("draw", parameters=GRID),))},
    ],
)
def test_a_caller_who_asked_for_a_length_gets_it(fields):
    assert length(**fields) is None
    assert length(**fields, stop_loops=True) == LOOP_TOKENS


def test_a_loop_must_outgrow_the_prompt_and_a_limit_on_thinking():
    assert length(prompt_tokens=3000) == 3000
    assert length(max_thinking=4000) > 4000
