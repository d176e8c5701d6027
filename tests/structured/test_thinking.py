"""Thinking is split from the answer. Stop strings and constraints apply to the answer alone."""

import pytest

from slotwise_protocol.request import Chat, JsonSchema, Message, OneOf, Regex, Text
from tests.structured.actors import CLOCK, actor, ask
from tests.tiny_models import IM_START

# What opens the thinking, what closes it, and how a prompt ends when it is off.
WAYS = {
    "hermes": ("<think>\n", "\n</think>\n\n", ":<think>\n\n</think>\n\n"),
    "xml": ("", "\n</think>\n\n", ":<think>\n\n</think>\n\n"),
    "mistral": ("[THINK]", "[/THINK]", ":[THINK][/THINK]"),
    "gemma": ("<|channel>thought\n", "\n<channel|>", ":<|channel>thought\n<channel|>"),
}


@pytest.fixture(scope="module", params=WAYS)
async def thinker(request, tmp_path_factory):
    async with actor(request.param, tmp_path_factory.mktemp("thinker")) as opened:
        opened.open, opened.close, opened.off = WAYS[request.param]
        yield opened


async def test_thinking_streams_apart_and_no_part_of_a_tag_shows(thinker):
    choice = await thinker.say(f"{thinker.open}a </b é\n\nc{thinker.close}It is 4.", ask())
    assert (choice.reasoning, choice.text) == ("a </b é\n\nc", "It is 4.")
    assert [delta.text for delta in thinker.deltas if delta.text] == list("It is 4.")
    assert next(delta.reasoning for delta in thinker.deltas if delta.reasoning) == "a"


async def test_a_stop_string_applies_to_the_answer(thinker):
    choice = await thinker.say(f"{thinker.open}5, 6{thinker.close}4, 5, 6", ask(), stop=["5", "\n"])
    assert (choice.reasoning, choice.text, choice.finish_reason) == ("5, 6", "4, ", "stop")


async def test_a_control_token_stops_it_by_its_text_or_its_id(thinker):
    answers = (
        ({"stop": ["<|im_start|>"]}, "4\n"),
        ({"stop": ["\n<|im_start|>user"]}, "4"),
        ({"stop": ["<|im_start|>system", "start"]}, "4\nuser 5"),
        ({"stop_token_ids": [IM_START]}, "4\n"),
        ({"stop_token_ids": [ord("5")]}, "4\nuser "),
    )
    for options, text in answers:
        for thought, prompt in (
            ("", Text("?")),
            (f"{thinker.open}a{thinker.close}", ask(tools=[CLOCK])),
        ):
            choice = await thinker.say(f"{thought}4\n<|im_start|>user 5", prompt, **options)
            assert (choice.text, choice.finish_reason) == (text, "stop")


async def test_a_constraint_applies_to_the_answer(thinker):
    constraint = JsonSchema('{"properties": {"a": {"const": 1}}, "required": ["a"]}')
    choice = await thinker.say(
        f'{thinker.open}Hmm{thinker.close}{{"b', ask(), constraint=constraint
    )
    assert (choice.reasoning, choice.text, choice.finish_reason) == ("Hmm", '{"a": 1}', "stop")
    choice = await thinker.say(f"{thinker.open}x{thinker.close}", ask(), constraint=Regex("\n a"))
    assert choice.text == "\n a"


async def test_a_constrained_answer_cannot_end_while_it_thinks(thinker):
    script = f"{thinker.open}Hmm"
    assert (await thinker.say(script, ask())).finish_reason == "stop"
    choice = await thinker.say(script, ask(), constraint=OneOf(("a",)), max_tokens=15)
    assert (choice.reasoning[:3], choice.text, choice.finish_reason) == ("Hmm", "", "length")


async def test_thinking_can_be_switched_off(thinker):
    choice = await thinker.say("<think>no", ask(think=False))
    assert (choice.reasoning, choice.text) == ("", "<think>no")
    assert thinker.prompt.endswith(thinker.off)


async def test_a_model_that_may_think_need_not(thinker):
    if thinker.open:
        assert (await thinker.say(" <this>", ask())).text == " <this>"
        assert (await thinker.say("<thi", ask())).text == "<thi"
        choice = await thinker.say("b", ask(), constraint=OneOf(("b",)))
        assert (choice.reasoning, choice.text) == ("", "b")


async def test_a_label_follows_the_thinking_and_survives_a_crash_in_it(thinker):
    # The repeats make drafts, so that the label's first logits are those of a drafted token.
    thoughts = f"{thinker.close[:-3]} " * 9 + "so"
    script, labels = f"{thinker.open}{thoughts}{thinker.close}", OneOf(("aa", "ab", "ba", "bb"))
    choice = await thinker.say(script, ask(), constraint=labels, temperature=9)
    assert choice.reasoning == thoughts.strip() and choice.text in labels.choices
    assert thinker.deltas[-1].text == choice.text and choice.finish_reason == "stop"
    if not thinker.open:
        again = await thinker.say(script, ask(), [b"so"], constraint=labels, temperature=9)
        assert again == choice


async def test_a_continued_message_goes_on_thinking_only_if_it_was(thinker):
    tag = thinker.open.strip() or "<think>"
    for said, expected in (f"{tag}So", ("on", "A")), ("So", ("", f"on{thinker.close}A")):
        chat = Chat([Message("user", "hi"), Message("assistant", said)])
        if tag == "<think>" or expected[0]:
            choice = await thinker.say(f"on{thinker.close}A", chat)
            assert (choice.reasoning, choice.text) == expected


async def test_a_text_prompt_is_never_parsed(thinker):
    script = "<think>a</think><tool_call>"
    assert (await thinker.say(script, Text("<think>"))).text == script


def overlong(thinker, thought, answer):
    """A script that would go on thinking, where the closing tag must be put in its mouth."""
    tag = thinker.close.rstrip()
    return thinker.open.strip() + thought + "." * len(tag) + thinker.close[len(tag) :] + answer


@pytest.mark.parametrize("most", [0, 5])
async def test_thinking_is_closed_at_its_limit_so_that_an_answer_comes(thinker, most):
    script = overlong(thinker, "abcde"[:most], "A")
    for constraint in None, Regex("A"), OneOf(("A",)):
        choice = await thinker.say(script, ask(), max_thinking=most, constraint=constraint)
        assert (choice.reasoning, choice.text) == ("abcde"[:most], "A")
        assert choice.finish_reason == "stop"
    chat = ask(tools=[CLOCK], forced_tool="clock")
    choice = await thinker.say(script, chat, max_thinking=most, logprobs=0)
    assert (choice.reasoning, choice.tool_calls[0].name) == ("abcde"[:most], "clock")
    assert len(choice.scores) == len(choice.tokens)


async def test_the_limit_lets_a_character_end_and_leaves_room_for_the_answer(thinker):
    choice = await thinker.say(overlong(thinker, "a🙂", "A"), ask(), max_thinking=2)
    assert (choice.reasoning, choice.text) == ("a🙂", "A")
    script = overlong(thinker, "x" * 40, "A")
    await thinker.say("", ask(), max_tokens=1)
    for room in {"max_tokens": 80}, {"window": len(thinker.prompt_ids) + 80}:
        choice = await thinker.say(script, ask(), max_thinking=999, **room)
        assert (choice.reasoning, choice.text) == ("x" * 40, "A")


async def test_a_model_that_was_cut_short_neither_thinks_on_nor_leaks_a_tag(thinker):
    tag = thinker.open.strip() or "<think>"
    answer = f"A{thinker.close.strip()}B{tag}{'.' * len(thinker.close.rstrip())}C"
    choice = await thinker.say(overlong(thinker, "abc", answer), ask(), max_thinking=3)
    assert (choice.reasoning, choice.text) == ("abc", "ABC")


async def test_a_limit_that_is_not_reached_changes_nothing(thinker):
    script = f"{thinker.open}abc{thinker.close}A"
    assert await thinker.say(script, ask(), max_thinking=30) == await thinker.say(script, ask())
    for prompt in ask(think=False), Text("?"):
        assert (await thinker.say("plain", prompt, max_thinking=0)).text == "plain"


async def test_a_crash_in_or_after_the_forced_tag_changes_nothing(thinker):
    if thinker.name == "hermes":
        # With scores each token is sampled, so the runner can be made to crash within the tag.
        script, options = overlong(thinker, "abcde", "AB"), {"max_thinking": 5, "logprobs": 0}
        whole = await thinker.say(script, ask(), **options)
        again = await thinker.say(script, ask(), [b"e...", b"A"], **options)
        assert (again.reasoning, again.text, again.tokens) == ("abcde", "AB", whole.tokens)
        assert thinker.model.restarts == 2


async def test_the_limit_holds_for_sequences_that_are_preempted(thinker):
    if thinker.name == "xml":
        options = {"n": 32, "seed": 0, "logit_bias": {ord("a"): 100}, "choices": ["yes"]}
        answer = await thinker.model.generate(ask(), max_thinking=300, **options)
        assert {(each.reasoning, each.text) for each in answer.choices} == {("a" * 300, "yes")}
        assert thinker.model.stats.preemptions
