"""--append-to, and templates that walk a chat."""

import csv
import json

import pytest
from msgspec.structs import replace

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


async def test_turns_come_out_in_one_form_that_datasets_loads(bench, tmp_path):
    datasets = pytest.importorskip("datasets")
    parts = [{"type": "text", "text": "a"}]
    odd = [{"role": "User", "content": parts, "name": None}, {"role": "assistant", "content": None}]
    chats = [odd, json.dumps(turns("a", "")), None, "no chat"]
    await bench.given([{"chat": chat} for chat in chats]).run(prompt="go", append_to="chat")
    loaded = datasets.Dataset.from_json(str(bench.output), cache_dir=str(tmp_path / "cache"))
    whole = turns("a", "", "go", "GO")
    assert list(loaded["chat"]) == [whole, whole, turns("go", "GO"), None]


async def test_a_turn_keeps_its_other_keys(bench):
    chat = [{"role": "user", "content": "a", "weight": 0}]
    await bench.given([{"chat": chat}]).run(append_to="chat")
    assert bench.column("chat")[0][0] == chat[0]


@pytest.mark.parametrize(
    ("chat", "prompt", "cause", "is_kept"),
    [
        (turns("a"), "{{q}}", "leave --prompt out", True),
        (turns("a", "b"), None, "--prompt gives the next", True),
        (turns("a", "b"), "{{blank}}", "the prompt is empty", True),
        ("text", "{{q}}", "must be a list of messages", False),
        ("[cut", "{{q}}", "must be a list of messages", False),
        ([{"from": "human", "value": "a"}], "{{q}}", "each with a role and content", False),
        ([{"role": "user"}], None, 'has no "content"', False),
    ],
)
async def test_a_chat_that_cannot_go_on_fails_its_row(bench, chat, prompt, cause, is_kept):
    good = {"prompt": "p", "q": "q", "blank": "b"}
    await bench.given([{"chat": chat, "q": "q", "blank": " "}, good]).run(
        prompt=prompt, append_to="chat"
    )
    assert cause in bench.column("error")[0] and not bench.column("error")[1]
    assert bench.column("chat")[0] == (chat if is_kept else None)


async def test_a_failed_row_gains_its_turns_once_when_it_is_retried(bench, tmp_path):
    async def fail(text, options):
        if text == "x":
            raise SlotwiseError(ErrorCode.DECODE_FAILED, "planted")
        return [said("cut", "length")]

    bench.given([{"chat": turns("a", "b"), "q": q} for q in "xy"]).script = fail
    await bench.run(prompt="{{q}}", append_to="chat")
    assert bench.column("chat") == [turns("a", "b"), turns("a", "b", "y", "cut")]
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
