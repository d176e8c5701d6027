"""Every message reaches the prompt, in a form that the template takes, or the chat is refused."""

import pytest

from slotwise.text.chat import ChatFormat
from slotwise_protocol.errors import ErrorCode, SlotwiseError
from slotwise_protocol.request import Chat, Message, Tool, ToolCall

ROLES = {"s": "system", "d": "developer", "u": "user", "a": "assistant", "t": "tool"}
TURN = "[{{ m.role[0] }}:{{ m.content }}]"
PARTS = "[{{ m.role[0] }}:{% for part in m.content %}{{ part.text }}{% endfor %}]"
CALL = (
    '<tool_call>{"name": "{{ c.function.name }}", '
    '"arguments": {{ c.function.arguments | tojson }}}</tool_call>'
)
TOOLS = "{{ tools[0].function.description if tools }}"


def each(body, only="true"):
    return f"{{% for m in messages if {only} %}}{body}{{% endfor %}}"


def refusing(condition):
    return f"{{{{ raise_exception('no') if {condition} }}}}"


def render(source, messages, tools=()):
    if isinstance(messages, str):
        messages = [Message(ROLES[word[0]], word[1:]) for word in messages.split()]
    chat_format, chat = ChatFormat(source, None, None), Chat(messages, list(tools))
    chat_format.check_arrival(chat)
    return chat_format.render(chat).replace("\n\n", "+")


FIRST_SYSTEM_ONLY = each(
    "{% if m.role in ('user', 'assistant') or loop.first and m.role == 'system' %}"
    + TURN
    + "{% endif %}"
)
ALTERNATING = each(refusing("(m.role == 'user') != loop.index0 is even") + TURN)
SYSTEM_IF_USER_IS_LAST = each(TURN, "m.role != 'system' or messages[-1].role == 'user'")


@pytest.mark.parametrize(
    ("source", "chat", "prompt"),
    [
        (each(TURN), "s1 d2 u3 u4 a5 s6 u7", "[s:1][d:2][u:3][u:4][a:5][s:6][u:7]"),
        (each(PARTS), "s1 u2 a3 u4 a5", "[s:1][u:2][a:3][u:4][a:5"),
        (each("{{ m.content[0].text }}"), "u12 a34 u56", "123456"),
        (
            each(f"{{% if m.role == 'user' %}}{PARTS}{{% else %}}{TURN}{{% endif %}}"),
            "s1 u2 a3 u4",
            "[s:1][u:2][a:3][u:4]",
        ),
        (FIRST_SYSTEM_ONLY, "s1 s2 u3 u4", "[s:1+2][u:3][u:4]"),
        (FIRST_SYSTEM_ONLY, "d1 u2 a3 s4 u5", "[s:1+4][u:2][a:3][u:5]"),
        (ALTERNATING, "u1 u2 a3 a4 u5", "[u:1+2][a:3+4][u:5]"),
        (ALTERNATING, "s1 s2 u3 a4 u5", "[u:1+2+3][a:4][u:5]"),
        (ALTERNATING, "s1 a2 u3", "[u:1][a:2][u:3]"),
        (each(TURN, "m.role != 'system'"), "s1 u2", "[u:1+2]"),
        (SYSTEM_IF_USER_IS_LAST, "s1 u2", "[s:1][u:2]"),
        (SYSTEM_IF_USER_IS_LAST, "s1 u2 a3", "[u:1+2][a:3"),
        (each("{{ m.content.split('</think>')[-1] }}"), "u1 a<think>old</think>2 u3", "123"),
    ],
)
def test_each_message_arrives(source, chat, prompt):
    assert render(source, chat) == prompt


@pytest.mark.parametrize(
    ("source", "messages", "words"),
    [
        ("{{ messages[-1].content }}", "uparis aparis uparis", "the user message 'paris'"),
        (each(TURN, "m.role == 'user'"), [Message("critic", "Bad."), Message("user", "?")], "Bad."),
        (each("{{ m.text }}"), "u1", "the user message '1'"),
    ],
)
def test_a_message_that_cannot_arrive_is_named(source, messages, words):
    with pytest.raises(SlotwiseError, match=words) as caught:
        render(source, messages)
    assert caught.value.code == ErrorCode.TEMPLATE_ERROR


CALLS = [ToolCall("a", "f", '{"n": 1}'), ToolCall("b", "f", '{"n": 2}')]
HISTORY = [
    Message("user", "?"),
    Message("assistant", "Wait.", tool_calls=CALLS),
    Message("tool", "one", tool_call_id="a"),
    Message("tool", "two", tool_call_id="b"),
]
ONE, TWO = (f'<tool_call>{{"name": "f", "arguments": {{"n": {n}}}}}</tool_call>' for n in (1, 2))


def test_a_template_that_shows_one_call_and_no_text_beside_it_gets_them_in_turn():
    body = f"{{% for c in (m.tool_calls or [])[:1] %}}{CALL}{{% else %}}{TURN}{{% endfor %}}"
    prompt = render(TOOLS + each(body), HISTORY, [Tool("f")])
    assert prompt == f"[u:?][a:Wait.]{ONE}[t:one]{TWO}[t:two]"


def test_a_template_that_knows_tools_but_drops_calls_gets_them_as_text():
    prompt = render(TOOLS + each(TURN), HISTORY).replace("\n", "")
    assert prompt.startswith(f"[u:?][a:Wait.{ONE}{TWO}][u:<tool_response>one")


def test_words_beside_calls_in_an_unknown_format_arrive():
    body = (
        f"{{% for c in m.tool_calls or [] %}}<{{{{ c.function }}}}>{{% else %}}{TURN}{{% endfor %}}"
    )
    source = each(refusing("loop.index0 and loop.previtem.role == m.role == 'assistant'") + body)
    assert "Wait." in render(source, HISTORY)


def test_words_that_find_no_place_before_their_calls_are_never_dropped():
    """It shows no words beside calls, and opens only a chat's first call."""
    call = CALL.replace("<tool_call>", "{{ '<tool_call>' if m == messages[1] }}")
    body = f"{{% for c in m.tool_calls or [] %}}{call}{{% else %}}{TURN}{{% endfor %}}"
    source = each(refusing("loop.index0 and loop.previtem.role == m.role == 'assistant'") + body)
    later = [Message("assistant", "Again.", tool_calls=CALLS[:1]), HISTORY[2]]
    apart = [HISTORY[0], Message("assistant", "Wait."), Message("assistant", tool_calls=CALLS)]
    prompt = render(TOOLS + source, HISTORY, [Tool("f")])
    assert prompt.startswith(f"[u:?]Wait.{ONE}")
    assert render(TOOLS + source, apart + HISTORY[2:], [Tool("f")]) == prompt
    with pytest.raises(SlotwiseError, match=r"leaves out the assistant message 'Again\.'"):
        render(TOOLS + source, HISTORY + later, [Tool("f")])
