"""Constraints on a real runner, whose model is noise and so tries every corner of a grammar."""

import asyncio
import json
import re
from collections import Counter

import pytest
from jsonschema.validators import validator_for

from slotwise import ErrorCode, SlotwiseError
from slotwise_protocol.request import Chat, JsonSchema, Message, OneOf, Regex, Text
from tests.structured.actors import TOKENS, actor
from tests.structured.schemas import SCHEMAS, number, record, text
from tests.tiny_models import IM_END

# Noise seldom ends a string or a number by itself.
BRIEF = {**dict.fromkeys(b'"', 3), **dict.fromkeys(b",]}", 2)}
JSON_MODE = JsonSchema('{"type":"object"}')


@pytest.fixture(scope="module")
async def plain(tmp_path_factory):
    async with actor("mistral", tmp_path_factory.mktemp("plain")) as opened:
        yield opened


def schema(value):
    return JsonSchema(json.dumps(value))


def validate(value, answer):
    validator = validator_for(value)
    validator(value, format_checker=validator.FORMAT_CHECKER).validate(json.loads(answer))


async def test_five_hundred_answers_over_varied_schemas_all_validate(plain):
    options = {"n": 20, "seed": 0, "max_tokens": 300, "logit_bias": BRIEF, "top_k": 0, "min_p": 0}
    answers = await asyncio.gather(
        *(
            plain.model.generate(Text(k), constraint=schema(v), **options)
            for k, v in SCHEMAS.items()
        )
    )
    stopped = Counter()
    for (name, value), answer in zip(SCHEMAS.items(), answers, strict=True):
        for choice in answer.choices:
            if choice.finish_reason == "stop" or choice.hit_bound:
                validate(value, choice.text)
                stopped[name] += 1
    assert stopped.keys() == SCHEMAS.keys() and stopped.total() >= 500


async def test_free_answers_are_the_same_beside_constrained_ones(plain):
    def free():
        return plain.model.generate(Text("free"), seed=3, max_tokens=30, ignore_eos=True)

    alone = await free()
    pattern, choices = r"\d{3}-[a-cé]{20}", ("yes", "yes, but", " no", "<|im_end|>")
    beside, matched, chosen = await asyncio.gather(
        free(),
        plain.model.generate(Text("a"), constraint=Regex(pattern), seed=0, n=4),
        plain.model.generate(Text("b"), constraint=OneOf(choices), seed=0, n=40, temperature=50),
    )
    assert beside.choices[0].tokens == alone.choices[0].tokens
    assert all(re.fullmatch(pattern, choice.text) for choice in matched.choices)
    assert {choice.text for choice in chosen.choices} == set(choices)


@pytest.mark.parametrize(
    "options",
    [
        {"stop": ['"', "}"]},
        {"ignore_eos": True},
        {"logit_bias": {IM_END: 100, 256: 100}},
        {"logit_bias": {IM_END: -100, ord("{"): -100}},
        {"logit_bias": {TOKENS["[ARGS]"]: 100}},
        {"window": 16, "shift": True},
        {"temperature": 0, "repeat_penalty": 2, "logprobs": 2},
    ],
    ids=str,
)
async def test_no_option_gets_an_invalid_answer_past_the_grammar(plain, options):
    value = record(word=text(minLength=7, maxLength=8), n={"type": "integer", "enum": [1, 12]})
    options |= {"seed": 0, "length_at_bounds": False}
    answer = await plain.model.generate(Text("x"), constraint=schema(value), **options)
    assert answer.choices[0].finish_reason == "stop"
    validate(value, answer.text)


async def test_only_the_new_text_of_a_continued_message_is_constrained(plain):
    chat = Chat([Message("user", "Well?"), Message("assistant", "I say ")])
    assert (await plain.model.generate(chat, constraint=OneOf(("no",)))).text == "no"


async def test_json_mode_has_no_room_for_endless_white_space(plain):
    bias = {**dict.fromkeys(b" \n\t", 100), ord("}"): 50}
    answer = await plain.model.generate(Text("JSON"), constraint=JSON_MODE, logit_bias=bias)
    assert (answer.text, answer.choices[0].finish_reason) == ("{}", "stop")


@pytest.mark.parametrize(
    ("value", "wish"),
    [
        (text(format="date"), '"2023-02-29"'),
        (text(format="date-time"), '"0000-01-01T23:59:60Z"'),
        (number(exclusiveMinimum=0, maximum=0.5), "0<|im_end|>"),
        (number(exclusiveMaximum=1), "0.99999999999999999999"),
        (number(exclusiveMinimum=-2.5), "-2.49999999999999999999"),
        ({**record(a={"type": "null"}), "additionalProperties": True}, '{"a": null, "\\u0061": 1}'),
        ({**record(a={"type": "null"}), "x-guidance": {"whitespace_flexible": True}}, '{  "a"'),
        (record(a={"type": "null"}), '{"a": null, "b": 1}'),
    ],
)
async def test_a_model_that_aims_at_a_loophole_is_turned_away(plain, value, wish):
    choice = await plain.say(wish, Text("x"), constraint=schema(value), logit_bias=BRIEF)
    assert choice.finish_reason == "stop" and not choice.text.startswith(wish)
    validate(value, choice.text)


async def test_a_leap_day_is_a_date(plain):
    choice = await plain.say('"2024-02-29"', Text("x"), constraint=schema(text(format="date")))
    assert choice.text == '"2024-02-29"'


@pytest.mark.parametrize(
    ("constraint", "words"),
    [
        (schema(record(a={"type": "array", "uniqueItems": True})), '"uniqueItems" cannot be'),
        (schema({"not": {"type": "null"}, "x-guidance": {"lenient": True}}), '"not" cannot be'),
        (schema({"if": {}, "then": {}}), '"then"'),
        (schema({"oneOf": [{"type": "integer"}, {"type": "number"}]}), "oneOf cannot be"),
        (schema({"oneOf": [record(a=text()), record(b=text())]}), "oneOf cannot be"),
        (schema({"type": "object", "minProperties": 2}), "minProperties"),
        (schema(text(pattern="(?=a)b")), "pattern: "),
        (schema(text(format="regex")), 'format "regex"'),
        (schema({"$ref": "other.json"}), "$ref"),
        (schema({"$ref": "#/$defs/missing"}), "missing"),
        (schema({"$ref": "#"}), "no answer can satisfy"),
        (schema({"const": 2**53 + 1}), "const"),
        (schema(number(minimum=1e300)), "minimum"),
        (schema(number(minimum=2, maximum=1)), "minimum"),
        (schema({"properties": 5}), "wrong type"),
        (schema({"description": "x" * 300_000}), "262,144 bytes"),
        (schema({"enum": list(range(30_000))}), "20,000 values"),
        (schema({"properties": {str(n): {} for n in range(1001)}}), "1,000 properties"),
        (schema({"required": [str(n) for n in range(1001)]}), "1,000 properties"),
        (JsonSchema('{"items":' * 70 + "{}" + "}" * 70), "64 levels"),
        (JsonSchema("[" * 100_000), "64 levels"),
        (JsonSchema("{"), "cannot be read"),
        (JsonSchema("false"), "must be a JSON object"),
        (Regex("(a"), "unclosed group"),
        (Regex("a\\"), "backslash"),
        (Regex("a" * 20_000), "16,384 bytes"),
        (OneOf(()), "1 to 10,000 choices"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_what_cannot_be_enforced_is_refused_by_name(plain, constraint, words):
    with pytest.raises(SlotwiseError, match=re.escape(words)) as refusal:
        await plain.model.generate(Text("x"), constraint=constraint)
    assert (refusal.value.code, refusal.value.field) == (ErrorCode.INVALID_REQUEST, "constraint")
    assert plain.model.restarts == 0


async def test_a_grammar_that_cannot_go_on_fails_its_request_alone(plain):
    endless = {
        "$defs": {"x": {"$ref": "#/$defs/x"}},
        "type": "array",
        "items": {"$ref": "#/$defs/x"},
    }
    failed, free = await asyncio.gather(
        plain.model.generate(Text("x"), constraint=schema(endless | {"minItems": 1}), n=2),
        plain.model.generate(Text("y"), max_tokens=20, ignore_eos=True),
        return_exceptions=True,
    )
    assert failed.field == "constraint" and "could not go on" in failed.message
    assert free.completion_tokens == 20 and plain.model.restarts == 0
