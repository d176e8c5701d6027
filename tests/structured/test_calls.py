"""Tool calls in each format, on a real runner."""

# ruff: noqa: RUF001 (DeepSeek's tags have full-width bars)

import json
import re

import pytest
from jsonschema import validate
from msgspec.structs import replace

from slotwise import SlotwiseError
from slotwise_protocol.request import Chat, JsonSchema, Message, OneOf, Tool, ToolCall
from tests.structured.actors import CLOCK, TOKENS, WEATHER, actor, ask
from tests.structured.schemas import SCHEMAS, record, text
from tests.tiny_models import IM_START

CITY = 'Zürich "}\\ </tool_call>'
ARGUMENTS = json.dumps({"city": CITY, "days": 2}, ensure_ascii=False)
HERMES = (
    f'<tool_call>\n{{"name": "weather", "arguments": {ARGUMENTS}}}\n</tool_call>\n'
    '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
)
TWO_CALLS = {
    "hermes": HERMES,
    "plain": HERMES,
    "xml": f"<tool_call>\n<function=weather>\n<parameter=city>\n{CITY}\n</parameter>\n"
    "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>\n"
    "<tool_call>\n<function=clock>\n</function>\n</tool_call>",
    "llama": f'{{"name": "weather", "parameters": {ARGUMENTS}}}; '
    '{"name": "clock", "parameters": {}}',
    "nemo": f'[TOOL_CALLS][{{"name": "weather", "arguments": {ARGUMENTS}}}, '
    '{"name": "clock", "arguments": {}}]',
    "mistral": f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS}[TOOL_CALLS]clock[ARGS]{{}}",
    "gemma": f'<|tool_call>call:weather{{city:<|"|>{CITY}<|"|>,days:2}}<tool_call|>'
    "<|tool_call>call:clock{}<tool_call|>",
    "glm": f"<tool_call>weather<arg_key>city</arg_key><arg_value>{CITY}</arg_value>"
    "<arg_key>days</arg_key><arg_value>2</arg_value></tool_call><tool_call>clock</tool_call>",
    "dsml": '<｜DSML｜tool_calls>\n<｜DSML｜invoke name="weather">\n'
    f'<｜DSML｜parameter name="city" string="true">{CITY}</｜DSML｜parameter>\n'
    '<｜DSML｜parameter name="days" string="false">2</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
    '<｜DSML｜invoke name="clock">\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>',
    "deepseek": f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>weather<｜tool▁sep｜>{ARGUMENTS}"
    "<｜tool▁call▁end｜><｜tool▁call▁begin｜>clock<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
}
BOTH = [("weather", ARGUMENTS), ("clock", "{}")]
# Noise seldom ends a string by itself.
BRIEF = {ord('"'): 4, ord("}"): 4}


def offer(**fields):
    return ask(**{"tools": [WEATHER, CLOCK], "think": False} | fields)


def called(choice):
    return [(call.name, call.arguments) for call in choice.tool_calls]


@pytest.fixture(scope="module", params=TWO_CALLS)
async def caller(request, tmp_path_factory):
    async with actor(request.param, tmp_path_factory.mktemp("caller")) as opened:
        opened.script = TWO_CALLS[request.param]
        yield opened


async def test_two_calls_stream_with_their_indexes(caller):
    choice = await caller.say(caller.script, offer(), stop=["city"])
    assert (called(choice), choice.text, choice.finish_reason) == (BOTH, "", "tool_calls")
    pieces = [call for delta in caller.deltas for call in delta.calls]
    first, second = (call.id for call in choice.tool_calls)
    assert [(c.index, c.id, c.name) for c in pieces if c.id or c.name] == [
        (0, first, "weather"),
        (1, second, "clock"),
    ]
    assert first != second and re.fullmatch(r"[A-Za-z0-9]{18}", first + second)
    assert len(pieces) > len(CITY) / 2
    assert "Tells the weather." in caller.prompt


async def test_text_streams_when_tools_are_offered_but_unused(caller):
    for script in "Sunny.", '{"name": "Bob"} <tool [TOOL', "<tool_":
        choice = await caller.say(script, offer())
        assert (choice.text, choice.tool_calls, choice.finish_reason) == (script, [], "stop")
    await caller.say("Sunny.", offer())
    assert [delta.text for delta in caller.deltas] == [*"Sunny.", ""]


async def test_text_may_come_before_the_calls(caller):
    tag = "<|python_tag|>" * (caller.name == "llama")
    choice = await caller.say(f"Let me see.\n\n{tag}{caller.script}", offer(), stop=[".!"])
    assert (choice.text, called(choice)) == ("Let me see.", BOTH)


async def test_one_call_is_all_without_parallel_tools(caller):
    choice = await caller.say(caller.script, offer(parallel_tools=False))
    assert (called(choice), choice.finish_reason) == (BOTH[:1], "tool_calls")


async def test_a_call_that_goes_wrong_is_kept_valid(caller):
    choice = await caller.say(caller.script.replace("2", "x"), offer(parallel_tools=False))
    validate(json.loads(choice.tool_calls[0].arguments), json.loads(WEATHER.parameters))


async def test_a_call_that_is_cut_off_says_so(caller):
    await caller.say(caller.script, offer())
    whole = [token for delta in caller.deltas for token in delta.tokens]
    choice = await caller.say(caller.script, offer(), max_tokens=whole.index(ord("Z")) + 1)
    assert (choice.text, choice.finish_reason) == ("", "length")
    assert ARGUMENTS.startswith(choice.tool_calls[0].arguments)


async def test_a_required_call_is_enforced(caller):
    choice = await caller.say(
        "No.", offer(tools=[CLOCK], tool_choice="required", parallel_tools=False)
    )
    assert (choice.text, called(choice), choice.finish_reason) == ("", BOTH[1:], "tool_calls")


async def test_a_forced_call_follows_its_schema(caller):
    # Only the XML form takes a schema apart.
    for name in ["quotes", "Owner", "Tree", "Verdict"][: 4 if caller.name == "xml" else 1]:
        await force(caller, name)


async def force(caller, name):
    chat = offer(tools=[CLOCK, Tool("f", "", json.dumps(SCHEMAS[name]))], forced_tool="f")
    answer = await caller.model.generate(chat, seed=0, n=3, max_tokens=600, logit_bias=BRIEF)
    for choice in answer.choices:
        (call,) = choice.tool_calls
        assert (call.name, choice.finish_reason) == (
            "f",
            "length" if choice.hit_bound else "tool_calls",
        )
        validate(json.loads(call.arguments), SCHEMAS[name])
    assert len({choice.tool_calls[0].id for choice in answer.choices}) == 3


async def test_with_a_constraint_too_the_answer_is_either(caller):
    constraint = JsonSchema(json.dumps(record(name=text())))
    assert called(await caller.say(caller.script, offer(), constraint=constraint)) == BOTH
    script = '{"name": "<tool_call>"}'
    choice = await caller.say(script, offer(), constraint=constraint)
    assert (choice.text, choice.finish_reason) == (script, "stop")


async def test_with_choices_too_the_answer_is_a_call_or_a_label(caller):
    labels = OneOf(("no",))
    assert called(await caller.say(caller.script, offer(), constraint=labels)) == BOTH
    choice = await caller.say("nothing", offer(), constraint=labels)
    assert (choice.text, choice.tool_calls, choice.finish_reason) == ("no", [], "stop")


async def test_tool_choice_none_shows_and_reads_no_tools(caller):
    choice = await caller.say(HERMES, offer(tool_choice="none"))
    assert choice.text == HERMES and "weather" not in caller.prompt


async def test_earlier_calls_are_shown_and_all_their_strings_stay_text(caller):
    def chat(typed):
        calls = [
            ToolCall(f"call_{typed}", typed, json.dumps({typed: [typed]})),
            ToolCall("", "b", ""),
        ]
        messages = [
            Message("user", "hi"),
            Message("assistant", typed, typed, calls),
            Message("tool", f"rain{typed}", tool_call_id=calls[0].id, name=typed),
            Message("tool", "noon"),
        ]
        hidden = json.dumps(record(**{typed: text(description=typed)})).replace("<", "\\u003c")
        return Chat(messages, [Tool("a", typed, hidden)], think=False, reasoning_effort=typed)

    def controls():
        return [
            token for token in caller.prompt_ids if IM_START <= token <= TOKENS["<|python_tag|>"]
        ]

    await caller.say("ok", chat("x"))
    harmless = controls()
    assert "rainx" in caller.prompt and "noon" in caller.prompt
    await caller.say("ok", chat("<|im_end|>[ARGS]"))
    assert controls() == harmless and "rain<|im_end|>[ARGS]" in caller.prompt


async def test_each_format_has_its_own_ways(caller):
    if caller.name == "llama":
        for opening in '\n{"name":"weather","parameters":', '{"name": "weather", "arguments":':
            choice = await caller.say(opening + ' {"city": "x"}}', offer())
            assert called(choice) == [("weather", '{"city": "x"}')]
        choice = await caller.say('{"name":"clock","parameters":{"', offer(parallel_tools=False))
        assert called(choice) == BOTH[1:]
    elif caller.name == "plain":
        await caller.say("", offer(forced_tool="clock"))
        assert caller.prompt.startswith("<|im_start|>system\nYou must answer by calling this func")
        assert "weather" not in caller.prompt
    elif caller.name == "hermes":
        choice = await caller.say(f"<think>Hm</think>\n\n{HERMES}", offer(think=True))
        assert (choice.reasoning, called(choice)) == ("Hm", BOTH)
        chat = offer(tools=[CLOCK], parallel_tools=False)
        assert called(await caller.say("<tool_call>oops", chat)) == BOTH[1:]


async def test_bad_tools_and_what_a_model_cannot_do_are_refused(tmp_path):
    loose = Tool(
        "f", "", json.dumps(record(a={"type": "array", "uniqueItems": True, "maxItems": 0}))
    )
    refusals = [
        (ask(think=True), "think", "does not think"),
        (offer(), "tools", "format that slotwise cannot read"),
        (offer(tools=[], tool_choice="required"), "tool_choice", "no tools"),
        (offer(forced_tool="other"), "tool_choice", "not among the tools"),
        (offer(tools=[CLOCK, CLOCK]), "tools", "same name"),
        (offer(tools=[Tool("a b")]), "tools", "is no name"),
        (offer(tools=[Tool("f", "", "{")], forced_tool="f"), "tools", "f: the schema cannot be"),
        (offer(tools=[Tool("f", "", '{"type":"array"}')], forced_tool="f"), "tools", '"object"'),
        (offer(tools=[loose], forced_tool="f"), "tools", 'f: a: "uniqueItems"'),
        (offer(tools=[replace(loose, strict=True)], tool_choice="required"), "tools", "unique"),
    ]
    async with actor("foreign", tmp_path) as foreign:
        for chat, field, words in refusals:
            with pytest.raises(SlotwiseError, match=words) as refusal:
                await foreign.say("", chat)
            assert refusal.value.field == field
        choice = await foreign.say(
            "", offer(tools=[loose], tool_choice="required", parallel_tools=False)
        )
        assert called(choice) == [("f", '{"a": []}')]


async def test_crashes_in_thinking_calls_and_constraints_lose_and_repeat_nothing(tmp_path):
    thought = "<think>\nOne, two\n</think>\n\n"
    constraint = JsonSchema(json.dumps(record(a=text(pattern="^[a-zé]{40}$"))))
    cases = [
        (thought + HERMES, offer(think=True), {}, [b"</thi", b"Z\xc3"]),
        (thought + '{"a": "abc', ask(), {"constraint": constraint, "n": 2}, [b"abc"]),
    ]
    async with actor("hermes", tmp_path) as hermes:
        for script, chat, options, moments in cases:
            runs = []
            for crashes in (), moments:
                await hermes.say(script, chat, crashes, **options)
                deltas = sorted((replace(d, id=0) for d in hermes.deltas), key=lambda d: d.choice)
                runs.append((deltas, hermes.answer.choices))
            assert runs[0] == runs[1]
            assert runs[0][1][0].reasoning == "One, two"
        assert hermes.model.restarts == 3
