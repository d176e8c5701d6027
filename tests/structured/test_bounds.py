"""A string that its bound ended, while the model would have gone on, counts as cut off."""

import json
import re

import pytest

import slotwise
from slotwise.text.bounds import unbounded_regex, unbounded_schema
from slotwise_protocol.request import Chat, Message, Text, Tool
from tests.structured.actors import actor
from tests.structured.schemas import record, text

YEAR = "In which year did World War II end? Give the number."


@pytest.mark.parametrize(
    ("pattern", "free"),
    [
        (r"[A-Z][^?\n]{10,200}\?", r"[A-Z][^?\n]{10,}\?"),
        (r"(a{2,3}b){0,9}", r"(a{2,}b){0,}"),
        *((same, same) for same in (r"\d{4}a{3,3}b{0,1}", r"\{1,5}", r"[]{1,5}]", r"[\]{1,5}]")),
    ],
)
def test_only_an_upper_bound_is_taken_from_a_regex(pattern, free):
    assert unbounded_regex(pattern) == free


def test_only_the_bounds_of_strings_are_taken_from_a_schema():
    fixed = {"code": text(minLength=2, maxLength=2), "maxLength": {"maxItems": 3}}
    bounded = record(a=text(maxLength=5), b=text(pattern="^x{1,5}$"), **fixed)
    free = record(a=text(), b=text(pattern="^x{1,}$"), **fixed)
    assert json.loads(unbounded_schema(json.dumps(bounded))) == free
    assert unbounded_schema(same := json.dumps(free)) == same


def test_a_real_model_in_python_and_in_a_job(smollm, tmp_path):
    with slotwise.open(smollm, threads=1, kv_tokens=512) as model:
        whole, cut = (model.generate(YEAR, regex=rf"\d{{1,{n}}}", temperature=0) for n in (4, 3))
        assert (whole.parsed, whole.choices[0].finish_reason) == ("1945", "stop")
        assert (cut.text, cut.choices[0].finish_reason) == ("194", "length")
        assert "cut off by its bound" in cut.error
        wanted = model.generate(YEAR, regex=r"\d{1,3}", temperature=0, length_at_bounds=False)
        assert wanted.parsed == "194"

        pattern, rows = r"[A-Z][^?\n]{10,40}\?", [{"prompt": "Explain why the sky is blue."}]
        [row] = model.batch(rows, regex=pattern, temperature=0, output=tmp_path / "out.jsonl")
        assert (row["finish_reason"], row["error"]) == ("length", "")
        assert re.fullmatch(pattern, row["response"])


async def test_it_is_still_known_after_a_crash_and_in_a_call(tmp_path):
    value = record(a=text(maxLength=3), b={"type": "integer"})
    script, asked = '{"a": "abc", "b": 12}', {"length_at_bounds": True}
    async with actor("mistral", tmp_path) as it:
        choice = await it.say(script, Text("x"), [b'"b": 1'], schema=value, **asked)
        assert (choice.text, choice.finish_reason, it.model.restarts) == (script, "length", 1)
        assert it.deltas[-1].finish_reason == "length"

        chat = Chat([Message("user", "x")], [Tool("f", "", json.dumps(value))])
        choice = await it.say(f"[TOOL_CALLS]f[ARGS]{script}", chat, **asked)
        assert (choice.tool_calls[0].arguments, choice.finish_reason) == (script, "length")
