"""--append-to, and templates that walk a chat."""

import csv
import json
from itertools import product, takewhile
from pathlib import Path

import pytest
from msgspec.structs import replace

import slotwise
from slotwise_protocol.errors import ErrorCode, SlotwiseError
from slotwise_protocol.request import JsonSchema, ToolCall
from tests.cli.command import read_rows
from tests.jobs.bench import Bench, said

pytestmark = pytest.mark.anyio


def turns(*contents):
    roles = ["user", "assistant"] * len(contents)
    return [{"role": r, "content": text} for r, text in zip(roles, contents, strict=False)]


async def shout(text, options):
    return [said(text.upper() + "!" * at, reasoning="hm") for at in range(options.n)]


def shouting(folder, *names):
    bench = Bench(folder, *names)
    bench.script = shout
    return bench


@pytest.fixture
def bench(tmp_path):
    return shouting(tmp_path)


async def test_jobs_in_a_row_grow_a_chat_with_turns_that_the_model_wrote(tmp_path):
    first = shouting(tmp_path, "in.jsonl", "1.jsonl").given([{"q": "hi", "tone": "kind"}])
    await first.run(prompt="{{q}}", system="Be {{tone}}.", append_to="messages")
    second = shouting(tmp_path, "1.jsonl", "2.jsonl")
    walk = "{% for m in messages[1:] %}{{m.role}}={{m.content}} {% endfor %}"
    await second.run(prompt=walk, output_column="next")
    third = shouting(tmp_path, "2.jsonl", "3.jsonl")
    await third.run(prompt="{{next | lower}}", system="Unused.", append_to="messages", n=2)
    asked = "user=hi assistant=hi "
    system = {"role": "system", "content": "Be kind."}
    chats = [[system, *turns("hi", "HI", asked, asked.upper() + end)] for end in ("", "!")]
    assert third.column("messages") == chats
    assert [each.content for each in third.last_prompt.messages] == ["Be kind.", "hi", "HI", asked]
    assert list(read_rows(third.output)[0])[:3] == ["q", "tone", "messages"]
    assert third.column("reasoning") == ["hm", "hm"]


async def test_the_chat_holds_the_very_prompt_that_was_answered(bench):
    bench.given([{"words": list("abcdefgh")}] * 20)
    await bench.run(prompt="{{words | random}}", append_to="chat")
    assert all(asked["content"].upper() == got["content"] for asked, got in bench.column("chat"))


async def test_without_a_prompt_the_turn_that_waits_is_answered(bench):
    rows = [{"chat": turns("a")}, {"prompt": "b"}, {"messages": turns("c"), "chat": []}]
    await bench.given(rows).run(append_to="chat")
    assert bench.column("chat") == [turns("a", "A"), turns("b", "B"), turns("c", "C")]


async def test_a_table_holds_a_chat_as_text(tmp_path):
    bench = shouting(tmp_path, "in.csv")
    with bench.source.open("w", newline="") as file:
        csv.writer(file).writerows([["Chat", "id"], [json.dumps(turns("a", "b")), 1]])
    walk = "{% for m in chat %}{{m.content}}{% endfor %}{{chat[-1].role}}"
    await bench.run(prompt=walk, append_to="chat")
    assert bench.column("Chat") == [turns("a", "b", "abassistant", "ABASSISTANT")]
    assert bench.column("chat") == [None]
    await bench.run(prompt="{{chat[:3]}}", overwrite=True)
    assert bench.asked == ['[{"']


async def test_earlier_turns_stay_as_they_were_and_datasets_loads_them(bench, tmp_path):
    datasets = pytest.importorskip("datasets")
    parts = [{"type": "text", "text": "a"}]
    odd = [{"role": "User", "content": parts, "name": None}, {"role": "assistant", "content": None}]
    chats = [odd, json.dumps(turns("a", "")), None, "no chat"]
    await bench.given([{"chat": chat} for chat in chats]).run(prompt="go", append_to="chat")
    loaded = datasets.Dataset.from_json(str(bench.output), cache_dir=str(tmp_path / "cache"))
    new = turns("go", "GO")
    assert list(loaded["chat"]) == [odd + new, turns("a", "") + new, new, "no chat"]


async def test_a_turn_keeps_its_other_keys(bench):
    chat = [{"role": "user", "content": "a", "weight": 0}]
    await bench.given([{"chat": chat}]).run(append_to="chat")
    assert bench.column("chat")[0][0] == chat[0]


@pytest.mark.parametrize(
    ("chat", "prompt", "cause"),
    [
        (turns("a"), "{{q}}", "leave --prompt out"),
        (turns("a", "b"), None, "--prompt gives the next"),
        (turns("a", "b"), "{{blank}}", "the prompt is empty"),
        ("text", "{{q}}", "must be a list of messages"),
        ("[cut", "{{q}}", "must be a list of messages"),
        ([{"from": "human", "value": "a"}], "{{q}}", "each with a role and content"),
        ([{"role": "user"}], None, 'has no "content"'),
    ],
)
async def test_a_chat_that_cannot_go_on_fails_its_row(bench, chat, prompt, cause):
    good = {"prompt": "p", "q": "q", "blank": "b"}
    await bench.given([{"chat": chat, "q": "q", "blank": " "}, good]).run(
        prompt=prompt, append_to="chat"
    )
    assert cause in bench.column("error")[0] and not bench.column("error")[1]
    assert bench.column("chat")[0] == chat


async def test_a_failed_row_gains_its_turns_once_when_it_is_retried(bench, tmp_path):
    async def fail(text, options):
        if text == "x":
            raise SlotwiseError(ErrorCode.DECODE_FAILED, "planted")
        return [said("Y")]

    bench.given([{"chat": turns("a", "b"), "q": q} for q in "xy"]).script = fail
    await bench.run(prompt="{{q}}", append_to="chat")
    assert bench.column("chat") == [turns("a", "b"), turns("a", "b", "y", "Y")]
    later = shouting(tmp_path, "out.jsonl", "later.jsonl")
    await later.run(prompt="go", append_to="chat")
    assert later.column("chat")[0] == turns("a", "b") and "earlier" in later.column("error")[0]
    bench.script = shout
    await bench.run(prompt="{{q}}", append_to="chat", retries=1)
    assert bench.column("chat") == [turns("a", "b", "x", "X"), turns("a", "b", "y", "Y")]
    await bench.refuses("--append-to was", prompt="{{q}}")


async def test_json_and_tool_calls_join_the_chat_as_a_model_reads_them(bench, tmp_path):
    async def call(text, options):
        if text == "json":
            return [said('{"a": 1}')]
        return [replace(said("", "tool_calls"), tool_calls=[ToolCall("c1", "f", "{}")])]

    tools = [{"type": "function", "function": {"name": "f"}}]
    bench.given([{"q": "json"}, {"q": "call", "tools": tools}]).script = call
    await bench.run(prompt="{{q}}", append_to="chat", constraint=JsonSchema("{}"))
    answered, called = bench.column("chat")
    assert answered == turns("json", '{"a": 1}') and bench.column("response")[0] == {"a": 1}
    function = {"name": "f", "arguments": "{}"}
    assert called[1]["tool_calls"] == [{"id": "c1", "type": "function", "function": function}]
    result = {"role": "tool", "content": "r", "tool_call_id": "c1"}
    later = shouting(tmp_path, "2.jsonl", "3.jsonl").given([{"chat": [*called, result]}])
    await later.run(append_to="chat")
    assert later.column("chat") == [[*called, result, {"role": "assistant", "content": "R"}]]


@pytest.mark.parametrize(
    "fields", [{"append_to": name} for name in ("", "Response", "error")] + [{"raw": True}]
)
def test_a_column_or_a_flag_that_cannot_hold_a_chat_is_refused(bench, fields):
    with pytest.raises(SlotwiseError, match="--append-to"):
        bench.open(**{"append_to": "chat"} | fields)


WHOLE = "FROM input WHERE error = '' AND finish_reason IN ('stop', 'tool_calls')"


def test_the_manual_gives_that_filter():
    assert (
        WHOLE.removeprefix("FROM input ")
        in (Path(__file__).parents[2] / "docs/batch.md").read_text()
    )


@pytest.mark.parametrize("between", ["jsonl", "csv", "parquet"])
async def test_one_filter_keeps_the_rows_that_are_whole_in_every_job(tmp_path, between):
    async def end_as_told(text, options):
        calls = [ToolCall("c1", "f", "{}")] * (text == "tool_calls")
        return [replace(said("!", text), tool_calls=calls)]

    ends = list(product(["stop", "length", "repetition", "tool_calls"], repeat=2))
    first = Bench(tmp_path, output=f"1.{between}").given({"a": a, "b": b} for a, b in ends)
    second = Bench(tmp_path, first.output.name, "2.jsonl")
    first.script = second.script = end_as_told
    await first.run(prompt="{{a}}", output_column="chosen", append_to="chat")
    await second.run(prompt="{{b}}", output_column="rejected", append_to="chat")
    whole = ("stop", "tool_calls")
    kept = slotwise.select(second.output, f"SELECT a, b {WHOLE}")
    assert [(row["a"], row["b"]) for row in kept] == list(product(whole, whole))
    for (a, b), chat in zip(ends, second.column("chat"), strict=True):
        chat = json.loads(chat) if chat and isinstance(chat, str) else chat or []
        assert [turn["content"] for turn in chat[::2]] == list(
            takewhile(whole.__contains__, (a, b))
        )


async def test_a_higher_limit_mends_a_row_down_the_chain(tmp_path):
    async def three_tokens(text, options):
        limit = options.max_tokens if text == "long" else 3
        return [said("abc"[:limit], "stop" if limit >= 3 else "length")]

    first = Bench(tmp_path, output="1.jsonl").given([{"prompt": "short"}, {"prompt": "long"}])
    first.script, second = three_tokens, shouting(tmp_path, "1.jsonl")
    for limit, answers in (2, ["ABC", None]), (3, ["ABC", "ABC"]):
        await first.run(max_tokens=limit)
        await second.run(prompt="{{response}}", output_column="next")
        assert second.column("next") == answers


async def test_a_new_call_has_its_arguments_in_the_form_of_the_earlier_ones(bench):
    async def call(text, options):
        return [replace(said("", "tool_calls"), tool_calls=[ToolCall("c2", "f", '{"n": 6}')])]

    calls = [{"type": "function", "function": {"name": "f", "arguments": {"n": 5}}}]
    chat = [*turns("a"), {"role": "assistant", "tool_calls": calls}]
    bench.given([{"chat": chat}]).script = call
    await bench.run(prompt="again", append_to="chat")
    *earlier, _, new = bench.column("chat")[0]
    assert (earlier, new["tool_calls"][0]["function"]["arguments"]) == (chat, {"n": 6})
