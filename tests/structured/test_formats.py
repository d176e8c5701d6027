"""Every format in the table, through the real grammars and parser."""

# ruff: noqa: RUF001 (DeepSeek's tags have full-width bars)

import json
import random

import pytest
from jsonschema import validate

from slotwise.text.call_formats import FORMATS, format_in
from slotwise.text.chat import ChatFormat
from slotwise_protocol.request import Chat, Message, Tool, ToolCall
from tests.structured.actors import CLOCK, TEMPLATES, WEATHER, ask, template
from tests.structured.recital import Masked, recitals
from tests.structured.schemas import SCHEMAS, record, text

OSLO, NOON = ("weather", {"city": "Oslo"}), ("clock", {})
JSON = '{"name": "weather", "arguments": {"city": "Oslo"}}', '{"name": "clock", "arguments": {}}'


def dsml(block, space=""):
    tag = f"｜DSML｜{space}"
    return (
        f'<{tag}{block}>\n<{tag}invoke name="weather">\n<{tag}parameter name="city" string="true">'
        f'Oslo</{tag}parameter>\n</{tag}invoke>\n<{tag}invoke name="clock">\n</{tag}invoke>\n'
        f"</{tag}{block}>"
    )


# The formats that tests/structured/test_calls.py leaves out.
TWO_CALLS = {
    "Seed-OSS": "<seed:tool_call>\n<function=weather>\n<parameter=city>Oslo</parameter>\n"
    "</function>\n</seed:tool_call>\n<seed:tool_call>\n<function=clock>\n</function>\n"
    "</seed:tool_call>",
    "GLM 4.5": "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n"
    "</tool_call>\n<tool_call>clock\n</tool_call>",
    "DeepSeek R1": "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>weather"
    '\n```json\n{"city": "Oslo"}\n```<｜tool▁call▁end｜>\n'
    "<｜tool▁call▁begin｜>function<｜tool▁sep｜>clock\n"
    "```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "DeepSeek V3.2": dsml("function_calls"),
    "DeepSeek V4.1": dsml("calls", " "),
    "MiniMax M1": f"<tool_calls>\n{JSON[0]}\n{JSON[1]}\n</tool_calls>",
    "MiniMax M2": '<minimax:tool_call>\n<invoke name="weather">\n<parameter name="city">Oslo'
    '</parameter>\n</invoke>\n<invoke name="clock">\n</invoke>\n</minimax:tool_call>',
    "Nemotron Nano 2": f"<TOOLCALL>[{JSON[0]}, {JSON[1]}]</TOOLCALL>",
    "Apriel": f"<tool_calls>[{JSON[0]}, {JSON[1]}]</tool_calls>",
    "Apertus": '<|tools_prefix|>[{"weather": {"city": "Oslo"}}, {"clock": {}}]',
    "Functionary 3.1": '<function=weather>{"city": "Oslo"}</function><function=clock>{}</function>',
    "GigaChat 3.1": f"<|function_call|>{JSON[0]}",
}


def template_of(script):
    """One that writes any call as the script's first."""
    call = script.replace("weather", "{{ f.name }}").replace("Oslo", "{{ f.arguments.key }}")
    return template(call.replace("city", "key").replace('{"{{', "{ {{- '\"' }}{{"), "{# <think> #}")


@pytest.fixture(scope="module")
def recite(tiny_model):
    more = {name: template_of(script) for name, script in TWO_CALLS.items()}
    with recitals(tiny_model(), TEMPLATES | more) as recite:
        yield recite


@pytest.mark.parametrize("name", TWO_CALLS)
def test_calls_are_read_after_thinking_and_text(recite, name):
    script, calls = TWO_CALLS[name], [OSLO] if name == "GigaChat 3.1" else [OSLO, NOON]
    assert format_in(script, "weather", "city", "Oslo") is FORMATS[name]
    chat = ask(tools=[WEATHER, CLOCK])
    assert recite(name, f"<think>Hm</think>Wait.\n\n{script}", chat) == ("Hm", "Wait.", calls)
    assert recite(name, f"<think>Hm\n{script}", chat) == ("Hm", "", calls)
    assert recite(name, script, ask(tools=chat.tools, tool_choice="required")) == ("", "", calls)
    with pytest.raises(Masked):
        recite(name, script.replace("city", "town"), chat)


def test_a_misspelt_trigger_is_read(recite):
    script = TWO_CALLS["DeepSeek R1"].replace("▁calls▁begin", "_calls_begin")
    assert recite("DeepSeek R1", script, ask(tools=[WEATHER, CLOCK]))[2] == [OSLO, NOON]


def test_glm_tells_a_name_from_a_longer_one_and_a_mention_from_a_call(recite):
    chat, thought = ask(tools=[CLOCK, Tool("clock2")]), "Use <tool_call> now."
    script = f"<think>{thought}<tool_call>clock2\n</tool_call><tool_call>clock\n</tool_call>"
    assert recite("GLM 4.5", script, chat) == (thought, "", [("clock2", {}), NOON])
    script = "<tool_call>clock2</tool_call>\n<tool_call>clock</tool_call>"
    assert recite("glm", script, chat)[2] == [("clock2", {}), NOON]


def arguments_of(recite, name, schema, script, strict=False):
    chat = ask(tools=[Tool("f", "", json.dumps(schema), strict)], think=False)
    ((_, arguments),) = recite(name, script, chat)[2]
    return arguments


def test_a_closing_tag_inside_a_json_string_does_not_end_the_value(recite):
    schema, value = record(a={"type": "array"}), ["</arg_value></｜DSML｜parameter>", '\\"']
    written = json.dumps(value, ensure_ascii=False)
    glm = f"<tool_call>f<arg_key>a</arg_key><arg_value>{written}</arg_value></tool_call>"
    deepseek = (
        '<｜DSML｜tool_calls>\n<｜DSML｜invoke name="f">\n'
        '<｜DSML｜parameter name="a" string="false">'
        f"{written}</｜DSML｜parameter>\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>"
    )
    assert arguments_of(recite, "glm", schema, glm) == {"a": value}
    assert arguments_of(recite, "dsml", schema, deepseek) == {"a": value}


@pytest.mark.parametrize("strict", [False, True])
def test_gemma_writes_nested_values_in_its_own_notation(recite, strict):
    schema = record(
        path=text(pattern=r"^\w+$"),
        edits={"type": "array", "items": record(old=text(), new={"type": ["string", "null"]})},
        mode={"enum": ["fast", "safe"]},
        options={"type": "object"},
        **{"a:b": {"type": "boolean"}, "c-d": {}},
    )
    body = (
        '{~a:b~:true,c-d:[~~,{}],edits:[{new:null,old:~{"x":\n[1,~}],mode:~safe~,'
        "options:{z y:-1.5,a:[~b~,[]]},path:~f~}"
    )

    def read(body):
        script = f"<|tool_call>call:f{body}<tool_call|>".replace("~", '<|"|>')
        return arguments_of(recite, "gemma", schema, script, strict)

    assert read(body) == {
        "a:b": True,
        "c-d": ["", {}],
        "edits": [{"new": None, "old": '{"x":\n[1,'}],
        "mode": "safe",
        "options": {"z y": -1.5, "a": ["b", []]},
        "path": "f",
    }
    for right, wrong in ("safe", "slow"), ("~f~", "~f.~"), ("new:null,", ""), ("true", "1"):
        with pytest.raises(Masked):
            read(body.replace(right, wrong))


def test_gemma_leaks_no_tag_that_it_writes_out_of_place(recite):
    thought = "<|channel>thought\nHm<channel|>"
    for think, script in (
        (None, f"<|channel>{thought}A<channel|>"),
        (False, f"A{thought}<channel|>"),
    ):
        assert recite("gemma", script, ask(think=think)) == ("Hm", "A", [])
    assert recite("gemma", "<|channel>", ask()) == ("", "", [])


@pytest.mark.parametrize("name", ["gemma", "glm", "dsml"])
def test_whatever_the_grammar_of_a_named_tool_allows_is_read_as_valid(recite, name):
    for seed, (title, schema) in enumerate(SCHEMAS.items()):
        if schema.get("type") == "object":
            chat = ask(tools=[Tool("f", "", json.dumps(schema))], forced_tool="f", think=False)
            ((_, arguments),) = recite(name, random.Random(seed), chat)[2]
            validate(arguments, schema | {"title": title})


@pytest.mark.parametrize(
    ("name", "source"),
    [
        # As Mistral's do, it drops the words, and refuses two assistant messages in a row.
        (
            "mistral",
            TEMPLATES["mistral"].replace(
                "{{ m.content }}",
                "{{ m.content if not m.tool_calls }}"
                "{{ raise_exception('no') if loop.index0 and loop.previtem.role == m.role }}",
            ),
        ),
        # As Gemma 4's does, it puts them last.
        (
            "gemma",
            TEMPLATES["gemma"]
            .replace("{{ m.content }}", "{{ m.content if not m.tool_calls }}")
            .replace(
                "{% endfor %}<|im_end|>", "{% endfor %}{{ m.content if m.tool_calls }}<|im_end|>"
            ),
        ),
    ],
    ids=["dropped", "put last"],
)
def test_words_beside_calls_go_back_before_them(name, source):
    form, messages = ChatFormat(source, None, None), [Message("user", "hi")]
    for words in "One {}.", "Two.":
        calls = [ToolCall("", "clock", "{}")]
        messages += Message("assistant", words, tool_calls=calls), Message("tool", "noon")
    chat = Chat(messages, [CLOCK])
    form.check_arrival(chat)
    assert form.render(chat) == ChatFormat(TEMPLATES[name], None, None).render(chat)
