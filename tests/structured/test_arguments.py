"""What real models write in a call is neither masked nor misread, and what is invalid still is."""

import datetime as dt
import json
from itertools import permutations
from typing import Any, Literal

import pytest
from pydantic import BaseModel, Field, create_model

from slotwise import SlotwiseError
from slotwise_protocol.request import JsonSchema, Tool
from tests.structured.actors import CLOCK, WEATHER, ask
from tests.structured.recital import Masked, recitals
from tests.structured.schemas import record, text

INTEGER = {"type": "integer"}
READ = {
    "type": "object",
    "properties": {"path": text(), "offset": INTEGER, "limit": INTEGER},
    "required": ["path"],
}
DECIMAL = {"anyOf": [{"type": "number"}, text(pattern=r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$")]}


class Edit(BaseModel):
    old: str = ""
    new: str
    nested: list["Edit"] | None = None


@pytest.fixture(scope="module")
def recite(tiny_model):
    with recitals(tiny_model()) as recite:
        yield recite


def written(name, pairs):
    """A call to `f`. For XML, a string is written as it is."""
    if name == "xml":
        texts = [(key, each if isinstance(each, str) else json.dumps(each)) for key, each in pairs]
        body = "".join(f"<parameter={key}>\n{each}\n</parameter>\n" for key, each in texts)
        return f"<tool_call>\n<function=f>\n{body}</function>\n</tool_call>"
    body = ", ".join(f'"{key}": {json.dumps(each)}' for key, each in pairs)
    return {
        "hermes": f'<tool_call>\n{{"name": "f", "arguments": {{{body}}}}}\n</tool_call>',
        "llama": f'{{"name": "f", "parameters": {{{body}}}}}',
        "nemo": f'[TOOL_CALLS][{{"name": "f", "arguments": {{{body}}}}}]',
        "mistral": f"[TOOL_CALLS]f[ARGS]{{{body}}}",
    }[name]


@pytest.fixture
def call(recite):
    def call(name, schema, *pairs, how="auto"):
        tool = Tool("f", "", json.dumps(schema), strict=how == "strict")
        chat = ask(tools=[tool], think=False, forced_tool="f" if how == "named" else None)
        ((_, arguments),) = recite(name, written(name, pairs), chat)[2]
        return arguments

    return call


@pytest.mark.parametrize("how", ["auto", "named"])
@pytest.mark.parametrize("name", ["hermes", "xml", "llama", "nemo", "mistral"])
def test_arguments_come_in_any_order_and_each_once(call, name, how):
    path, offset, limit = ("path", "a"), ("offset", 5), ("limit", 10)
    for pairs in [*permutations([path, offset, limit]), (limit, path), (path,)]:
        assert call(name, READ, *pairs, how=how) == dict(pairs)
    for pairs in (), (limit,), (path, limit, limit), (path, ("other", 1)), (path, ("limit", "x")):
        with pytest.raises(Masked):
            call(name, READ, *pairs, how=how)


@pytest.mark.parametrize("strict", [False, True])
def test_arguments_may_be_written_without_spaces(recite, strict):
    arguments = {"path": "a", "offset": 5, "tags": ["b", "c"], "more": {"d": [1, 2], "e": None}}
    more = {"tags": {"type": "array", "items": text()}, "more": {"type": "object"}}
    tool = Tool("f", "", json.dumps(READ | {"properties": READ["properties"] | more}), strict)
    compact = "[TOOL_CALLS]f[ARGS]" + json.dumps(arguments, separators=(",", ":"))
    assert recite("mistral", compact, ask(tools=[tool], think=False))[2] == [("f", arguments)]


@pytest.mark.parametrize("name", ["hermes", "xml"])
def test_a_strict_tool_keeps_its_order(call, name):
    pairs = [("path", "a"), ("offset", 5), ("limit", 10)]
    assert call(name, READ, *pairs, how="strict") == dict(pairs)
    with pytest.raises(Masked):
        call(name, READ, *reversed(pairs), how="strict")


@pytest.mark.parametrize("name", ["hermes", "xml"])
def test_so_do_the_keys_of_nested_and_open_objects(call, name):
    edit = {"nested": [{"new": "c", "old": "d"}, {"nested": None, "new": ""}], "new": "b"}
    assert call(name, Edit.model_json_schema(), *edit.items()) == edit
    with pytest.raises(Masked):
        call(name, Edit.model_json_schema(), ("new", "b"), ("nested", [{"old": "d"}]))
    pairs = [("limit", 1), ("lim", [2]), ("path", "a"), ("paths", "b")]
    assert call(name, READ | {"additionalProperties": True}, *pairs) == dict(pairs)
    with pytest.raises(Masked):
        call(name, READ | {"additionalProperties": True}, ("path", "a"), ("limit", "x"))


@pytest.mark.parametrize("required", [2, 64, 70])
@pytest.mark.parametrize("name", ["hermes", "xml"])
def test_more_keys_than_a_rule_has_bits_for(call, name, required):
    pairs = [(f"k{n}", n) for n in range(80)]
    schema = {"properties": {key: INTEGER for key, _ in pairs}}
    schema["required"] = list(schema["properties"])[-required:]
    assert call(name, schema, *pairs[:: -1 if required <= 64 else 1]) == dict(pairs)
    with pytest.raises(Masked):
        call(name, schema, *pairs[:-1])


def test_exponents_and_escapes_are_not_masked(call):
    pairs = [("rate", 1e-05), ("city", "Zürich 🙂\x1b")]
    assert call("hermes", record(rate={"type": "number"}, city=text()), *pairs) == dict(pairs)


def field_of(kind, **limits):
    return create_model("f", a=(kind, Field(**limits))).model_json_schema()


@pytest.mark.parametrize("how", ["auto", "named", "strict"])
@pytest.mark.parametrize(
    ("schema", "read", "masked"),
    [
        (field_of(str | None), {"Paris": "Paris", "null": None, "None": None, "no": "no"}, []),
        (record(a={"type": ["null", "string"]}), {'"a"\n': '"a"\n', "12": "12", "": ""}, []),
        (field_of(str), {"null": "null", "[1]": "[1]"}, []),
        (field_of(Any), {"x": "x", "1.5": 1.5, '{"a":[]}': {"a": []}, "[a": "[a"}, []),
        (field_of(bool | None), {"True": True, "false": False, "None": None}, ["yes"]),
        (field_of(Literal["None", "a"] | None), {"None": "None", "null": None}, ["b"]),
        (field_of(dt.date | None), {"2024-02-29": "2024-02-29"}, ["2023-02-29"]),
        (field_of(str, min_length=2, max_length=4), {"</p>": "</p>"}, ["a", "abcde"]),
        (field_of(str, pattern="^a$|b[$^]"), {"a": "a", "cb$\n": "cb$\n"}, ["ac"]),
    ],
)
def test_xml_takes_bare_text_for_any_type_that_includes_string(call, schema, read, masked, how):
    assert {each: call("xml", schema, ("a", each), how=how)["a"] for each in read} == read
    for each in masked:
        with pytest.raises(Masked):
            call("xml", schema, ("a", each), how=how)


@pytest.mark.parametrize(
    ("schema", "read"),
    [
        (field_of(int | str), {"12": 12, "12 apples": "12 apples", "007": "007"}),
        (field_of(list[str] | str), {'["a"]': ["a"], "[a]": "[a]"}),
        (field_of(int | Literal["all"]), {"12": 12, "all": "all"}),
        (record(a=text(format="uri")), {"http://a.b": "http://a.b"}),
    ],
)
def test_xml_text_is_read_as_the_type_that_it_fits(call, schema, read):
    assert {each: call("xml", schema, ("a", each))["a"] for each in read} == read


@pytest.mark.parametrize(
    "bad",
    [
        DECIMAL,
        text(pattern=r"\bx"),
        text(format="regex"),
        text(required=True),
        {"type": "str"},
        {"$ref": "https://example.invalid/a.json"},
        {"$ref": "#/$defs/missing"},
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["hermes", "xml"])
def test_only_the_keyword_that_cannot_be_enforced_is_skipped(call, recite, name, bad):
    schema = record(price=bad, count=INTEGER)
    assert call(name, schema, ("count", 2), ("price", "x.50")) == {"count": 2, "price": "x.50"}
    for pairs in [("price", "x")], [("price", "x"), ("count", "two")]:
        with pytest.raises(Masked):
            call(name, schema, *pairs)
    for how in "named", "strict":
        with pytest.raises(SlotwiseError, match=r"^tools: f: price: "):
            call(name, schema, how=how)
    with pytest.raises(SlotwiseError, match=r"^constraint: order\.price: "):
        recite(name, "", ask(), JsonSchema(json.dumps(record(order=schema))))


OSLO = ("weather", {"city": "Oslo"})
BODIES = {
    "hermes": '{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>',
    "xml": "<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>",
}


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
@pytest.mark.parametrize("name", BODIES)
def test_a_call_ends_the_thinking_but_a_mention_of_its_tag_does_not(recite, name, tool_choice):
    chat, thought = ask(tools=[WEATHER], tool_choice=tool_choice), "Use <tool_call></tool_call>."
    for gap in "\n", "":
        script = f"<think>\n{thought}\n<tool_call>{gap}{BODIES[name]}"
        assert recite(name, script, chat) == (thought, "", [OSLO])


@pytest.mark.parametrize("name", BODIES)
def test_a_call_may_lack_its_opening_tag_or_be_spaced_badly(recite, name):
    chat, body = ask(tools=[WEATHER, CLOCK], think=False), BODIES[name]
    assert recite(name, body, chat) == ("", "", [OSLO])
    for between in "<tool_call>\n", "\n\n<tool_call>\n":
        assert recite(name, body + between + body, chat)[2] == [OSLO] * 2
    other = body.replace("weather", "unknown")
    assert recite(name, other, chat) == ("", other, [])
    if name == "xml":
        assert recite(name, f"<functional>\n{body}\n{body}", chat) == (
            "",
            "<functional>",
            [OSLO] * 2,
        )
