"""Each limit that the manual states: an answer at it is read whole, and one more is refused."""

import json
from functools import reduce

import pytest

from slotwise import SlotwiseError
from slotwise.engine import constraints as rules
from slotwise_protocol.request import JsonSchema, Regex, Tool
from tests.structured.actors import ask
from tests.structured.recital import recitals
from tests.structured.test_arguments import written


@pytest.fixture(scope="module")
def recite(tiny_model):
    with recitals(tiny_model()) as recite:
        yield recite


def compact(value):
    return json.dumps(value, separators=(",", ":"))


def padded(size):
    return {"description": "x" * (size - len(compact({"description": ""})))}


def nested(levels):
    """`levels` counts the values' depth, of which `{"type": "null"}` takes one."""
    schema = reduce(lambda inner, _: {"items": inner}, range(levels - 1), {"type": "null"})
    return schema, reduce(lambda inner, _: [inner], range(levels - 1), None)


def properties(count, required):
    keys = {f"k{n}": {"type": "integer"} for n in range(count)}
    schema = {"properties": keys, "required": list(keys) * required}
    return schema, dict.fromkeys(keys if required else ["k1", f"k{count - 1}"], 1)


def patterns(count):
    keys = {f"^k{n}_": {"const": n} for n in range(count)}
    return {"patternProperties": keys}, {"k0_": 0, f"k{count - 1}_": count - 1}


# For a size, a schema and a value. Then the limit, and the words of the refusal.
SCHEMAS = {
    "bytes": (lambda size: (padded(size), {}), 256 << 10, "262,144 bytes"),
    "levels": (nested, 64, "64 levels"),
    "enum": (lambda size: ({"enum": list(range(size - 1))}, size - 2), 20_000, "20,000 values"),
    "branches": (
        lambda size: ({"anyOf": [{"const": [n]} for n in range(size)]}, [size - 1]),
        6_666,
        "20,000 values",
    ),
    "optional": (lambda size: properties(size, False), 1_000, "1,000 properties"),
    "required": (lambda size: properties(size, True), 1_000, "1,000 properties"),
    "patterns": (patterns, 32, "32 patternProperties"),
}


@pytest.mark.parametrize("name", SCHEMAS)
def test_a_schema(recite, name):
    make, limit, words = SCHEMAS[name]
    schema, value = make(limit)
    answer = json.dumps(value)
    assert recite("plain", answer, ask(), JsonSchema(compact(schema)))[1] == answer
    with pytest.raises(SlotwiseError, match=words):
        recite("plain", "", ask(), JsonSchema(compact(make(limit + 1)[0])))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", ["hermes", "xml"])
def test_a_tool_with_the_most_optional_properties(recite, name, strict):
    def call(count):
        schema, value = properties(count, required=False)
        chat = ask(tools=[Tool("f", "", compact(schema), strict)], think=False)
        return recite(name, written(name, value.items()), chat)[2] == [("f", value)]

    assert call(1_000)
    if strict:
        with pytest.raises(SlotwiseError, match="1,000 properties"):
            call(1_001)
    else:
        assert call(1_001)


def test_a_regex(recite):
    pattern = "|".join(f"{n:07}" for n in range(2048)) + "x"
    assert len(pattern) == 16 << 10
    assert recite("plain", "0002047x", ask(), Regex(pattern))[1] == "0002047x"
    with pytest.raises(SlotwiseError, match="16,384 bytes"):
        recite("plain", "", ask(), Regex(pattern + "y"))


def test_tools(recite):
    def call(count, size):
        """The last tool is called, and the first brings the schemas up to this size."""
        fields = [{f"k{n}_{k}": {"maximum": n + k} for k in range(10)} for n in range(count - 1)]
        schemas = [compact({"properties": each}) for each in fields]
        schemas.insert(0, compact(padded(size - sum(map(len, schemas)) - 250_000)))
        schemas[1] = compact(json.loads(schemas[1]) | padded(250_001))
        assert sum(map(len, schemas)) == size
        tools = [Tool(f"f{n or ''}", "", each) for n, each in enumerate(reversed(schemas))]
        pairs = [(f"k{count - 2}_9", 1), (f"k{count - 2}_0", 2)]
        calls = recite("xml", written("xml", pairs), ask(tools=tools, think=False))[2]
        return calls == [("f", dict(pairs))]

    assert call(256, 512 << 10)
    with pytest.raises(SlotwiseError, match="more than 256"):
        call(257, 512 << 10)
    with pytest.raises(SlotwiseError, match="524,288 bytes"):
        call(256, (512 << 10) + 1)


def test_the_time_to_compile(recite, monkeypatch):
    monkeypatch.setattr(rules, "COMPILE_LIMIT_S", -1)
    with pytest.raises(SlotwiseError, match="tools: it takes over -1 s to compile"):
        recite("plain", "", ask(tools=[Tool("slow")]))
