"""A tool's result stands where the model can tell which call it answers."""

import re

import pytest

from slotwise.text.chat import ChatFormat
from slotwise.text.turns import with_paired_results
from slotwise_protocol.request import Chat, Message, ToolCall
from tests.structured.actors import CLOCK, TEMPLATES, WEATHER

CALLS = [ToolCall("a", "weather", "{}"), ToolCall("b", "clock", "{}")]


def result(text, **fields):
    return Message("tool", text, **fields)


@pytest.mark.parametrize("name", ["harmony", "gemma", "glm", "dsml", "hermes", "plain"])
@pytest.mark.parametrize(
    "results",
    [
        [result("NOON", tool_call_id="b"), result("WET", tool_call_id="a")],
        [result("NOON", name="clock"), result("WET", name="weather")],
    ],
)
def test_results_reach_the_model_in_the_order_of_their_calls(name, results):
    messages = [Message("user", "hi"), Message("assistant", tool_calls=CALLS), *results]
    prompt = ChatFormat(TEMPLATES[name], None, None).render(Chat(messages, [WEATHER, CLOCK]))
    assert re.findall("WET|NOON", prompt) == ["WET", "NOON"]


def test_results_that_ids_cannot_tell_apart_keep_their_order():
    calls = [ToolCall("same", name, "{}") for name in ("weather", "clock", "weather")]
    results = [result(text, tool_call_id="same") for text in "123"]
    stray = result("4", tool_call_id="other")
    _, *paired = with_paired_results([Message("assistant", tool_calls=calls), *results, stray])
    wanted = [("1", "weather"), ("2", "clock"), ("3", "weather"), ("4", None)]
    assert [(each.content, each.name) for each in paired] == wanted
