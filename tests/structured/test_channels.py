"""gpt-oss's channels: analysis is the thinking, final is the answer, and no markup shows."""

import json

import pytest
from msgspec.structs import replace

from slotwise import SlotwiseError
from slotwise_protocol.request import Chat, JsonSchema, Message, OneOf, Regex, Text, ToolCall
from tests.structured.actors import CLOCK, OWN_CONTROLS, WEATHER, actor, ask
from tests.structured.schemas import record, text

NEXT = "<|end|><|start|>assistant"
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
THOUGHT = f"{ANALYSIS}Hm é{NEXT}"
CALL = '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Oslo"}'
OSLO = [("weather", '{"city": "Oslo"}')]
TOOLS = [WEATHER, CLOCK]


@pytest.fixture(scope="module")
async def oss(tmp_path_factory):
    async with actor("harmony", tmp_path_factory.mktemp("channels")) as opened:
        yield opened


def parts(choice):
    calls = [(call.name, call.arguments) for call in choice.tool_calls]
    return choice.reasoning, choice.text, calls, choice.finish_reason


async def test_the_channels_stream_apart(oss):
    choice = await oss.say(f"{THOUGHT}{FINAL}It is 4, not 5<|return|>", ask(), stop=[", ", "Hm"])
    assert parts(choice) == ("Hm é", "It is 4", [], "stop")
    assert [delta.reasoning for delta in oss.deltas if delta.reasoning] == list("Hm é")
    assert [delta.text for delta in oss.deltas if delta.text] == list("It is 4")


@pytest.mark.parametrize(
    ("script", "reasoning"),
    [
        (f"{FINAL}A", ""),
        (f"{THOUGHT}{THOUGHT}<|channel|>final <|constrain|>json<|message|>A", "Hm é\n\nHm é"),
        (f"{THOUGHT}<|channel|>commentary to=assistant{FINAL}A", "Hm é"),
        (f"{ANALYSIS}Hm{FINAL}<|message|>A", "Hm"),
        (f"{ANALYSIS}Hm<|start|>assistant{FINAL}A{NEXT}{FINAL}B", "Hm"),
    ],
)
async def test_slips_leak_no_markup(oss, script, reasoning):
    assert parts(await oss.say(script, ask())) == (reasoning, "A", [], "stop")


async def test_noise_leaks_no_markup_either(oss):
    eager = {oss.spellings.index(tag.encode()): 5 for tag in OWN_CONTROLS["harmony"][:5]}
    for constraint in None, JsonSchema(json.dumps(text(maxLength=30))):
        options = {"seed": 0, "n": 6, "max_tokens": 90, "logit_bias": eager}
        answer = await oss.model.generate(ask(tools=[CLOCK]), constraint=constraint, **options)
        assert any(choice.text for choice in answer.choices)
        assert not any("<|" in choice.reasoning + choice.text for choice in answer.choices)


async def test_an_answer_cut_in_a_header_shows_none_of_it(oss):
    for most in 3, 16, 21, 30:
        choice = await oss.say(f"{THOUGHT}{FINAL}A", ask(), max_tokens=most)
        assert "Hm é".startswith(choice.reasoning) and parts(choice)[1:] == ("", [], "length")


async def test_a_constraint_applies_in_the_final_channel(oss):
    schema = JsonSchema(json.dumps(record(a={"const": 1})))
    for constraint, expected in (schema, '{"a": 1}'), (Regex("x"), "x"), (OneOf(("y",)), "y"):
        for chat in ask(), ask(tools=TOOLS):
            choice = await oss.say(f"{THOUGHT}{FINAL}no", chat, constraint=constraint)
            assert parts(choice) == ("Hm é", expected, [], "stop")
        choice = await oss.say(THOUGHT + CALL, ask(tools=TOOLS), constraint=constraint)
        assert parts(choice) == ("Hm é", "", OSLO, "tool_calls")
        assert (await oss.say("", Text("?"), constraint=constraint)).text == expected


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.weather <|constrain|>json",
        "<|channel|>analysis to=functions.weather",
        " to=functions.weather<|channel|>commentary json",
    ],
)
async def test_a_call_is_named_in_a_header_and_a_preamble_is_text(oss, header):
    call = f'{header}<|message|>{{"city": "Oslo"}}<|call|>'
    script = f"{THOUGHT}<|channel|>commentary<|message|>Let me see.{NEXT}{call}"
    assert parts(await oss.say(script, ask(tools=TOOLS))) == (
        "Hm é",
        "Let me see.",
        OSLO,
        "tool_calls",
    )


async def test_a_call_can_be_required_or_named_and_is_never_made_unasked(oss):
    for fields in {"tool_choice": "required"}, {"forced_tool": "clock"}:
        for think, reasoning in (None, "Hm é"), (False, ""):
            chat = ask(tools=[CLOCK], think=think, **fields)
            choice = await oss.say(f"{THOUGHT}{FINAL}No.", chat, max_thinking=6)
            assert parts(choice) == (reasoning, "", [("clock", "{}")], "tool_calls")
    assert not (await oss.say(CALL, ask(tools=TOOLS, tool_choice="none"), max_tokens=60)).tool_calls


async def test_effort_and_the_switch(oss):
    for effort, shown in ("high", "high"), ("minimal", "low"), ("max", "high"):
        await oss.say(FINAL, ask(think=True, reasoning_effort=effort))
        assert f"Effort: {shown}" in oss.prompt
    assert parts(await oss.say("A<|end|>B", ask(think=False))) == ("", "A", [], "stop")
    assert oss.prompt.endswith(ANALYSIS + NEXT + FINAL)
    choice = await oss.say(CALL, ask(think=False, tools=TOOLS))
    assert parts(choice) == ("", "", OSLO, "tool_calls")


async def test_a_continued_message_goes_on_in_the_final_channel(oss):
    chat = Chat([Message("user", "hi"), Message("assistant", "It")], TOOLS)
    assert parts(await oss.say(" is.<|end|>", chat)) == ("", " is.", [], "stop")
    with pytest.raises(SlotwiseError, match="cannot make a call"):
        await oss.say("", replace(chat, tool_choice="required"))


async def test_earlier_thinking_words_and_calls_go_back_as_they_were_written(oss):
    calls = [ToolCall("1", "clock", "{}"), ToolCall("2", "weather", '{"city": "Oslo"}')]
    results = [Message("tool", "noon", tool_call_id="1"), Message("tool", "rain", tool_call_id="2")]
    said = Message("assistant", "Wait<|end|>", "Hm é", calls)
    await oss.say(FINAL, Chat([Message("user", "hi"), said, *results], TOOLS))
    preamble = f"<|channel|>commentary<|message|>Wait<|end|>{NEXT}"
    assert f"{THOUGHT}{preamble} to=functions.clock<|channel|>" in oss.prompt
    assert (
        oss.prompt.index("noon") < oss.prompt.index("functions.weather") < oss.prompt.index("rain")
    )
    # The tag that was typed stays text.
    assert oss.prompt_ids.count(oss.spellings.index(b"<|end|>")) == oss.prompt.count("<|end|>") - 1


async def test_thinking_is_closed_at_its_limit_and_is_not_opened_again(oss):
    script = f"{ANALYSIS}abc{'.' * len(NEXT)}"
    choice = await oss.say(f"{script}{FINAL}A", ask(), max_thinking=3)
    assert parts(choice) == ("abc", "A", [], "stop")
    choice = await oss.say(script + CALL, ask(tools=TOOLS), max_thinking=3)
    assert parts(choice) == ("abc", "", OSLO, "tool_calls")
    for most, reasoning in (3, "abc"), (0, ""):
        choice = await oss.say(script + THOUGHT, ask(), max_thinking=most, constraint=OneOf(("y",)))
        assert parts(choice) == (reasoning, "y", [], "stop")


async def test_a_crash_in_a_header_changes_nothing(oss):
    script = f"{ANALYSIS}abc{'.' * len(NEXT)}{CALL}"
    runs = [
        await oss.say(script, ask(tools=TOOLS), crashes, max_thinking=3)
        for crashes in ((), [b"...<|channel|>", b"Os"])
    ]
    assert runs[0] == runs[1] and oss.model.restarts == 2
