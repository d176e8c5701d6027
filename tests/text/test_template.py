import re

import pytest

from slotwise.text import sandbox
from slotwise.text.template import ChatTemplate
from slotwise_protocol.errors import ErrorCode, SlotwiseError
from slotwise_protocol.request import Message
from tests.tiny_models import CHATML

TRIMMING = "{% for m in messages %}{{ m.role }}:\n{{ m.content | trim }}</s>{% endfor %}"


def render(source, question="hi", answer=None):
    answers = [] if answer is None else [Message("assistant", answer)]
    return ChatTemplate(source, "<s>", "</s>").render([Message("user", question), *answers])


def failure(source, **chat):
    with pytest.raises(SlotwiseError) as caught:
        render(source, **chat)
    assert caught.value.code == ErrorCode.TEMPLATE_ERROR
    return caught.value.message


def test_a_chat_ends_with_the_assistants_turn_open():
    assert render(CHATML) == "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize("answer", ["Once", "Once upon ", "", "assistant", "<|im_end|>"])
def test_a_final_assistant_message_is_continued(answer):
    assert render(CHATML, answer=answer) == render(CHATML) + answer


@pytest.mark.parametrize(("answer", "ending"), [(" Once \n", "Once"), ("", ""), ("\n", "")])
def test_a_continued_message_is_trimmed_if_the_template_trims(answer, ending):
    assert render(TRIMMING, answer=answer) == f"user:\nhi</s>assistant:\n{ending}"


def test_a_message_that_the_template_leaves_out_cannot_be_continued():
    assert "leaves out the last assistant" in failure("{{ messages[0].content }}", answer="So")


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("  {% if true %}\na\n  {% endif %}\nb", "a\nb"),
        ("{{ bos_token }}{{ eos_token }}", "<s></s>"),
        ("{% for n in [1, 2, 3] %}{% if n > 2 %}{% break %}{% endif %}{{ n }}{% endfor %}", "12"),
        ("{% for c in 'ab' %}{{ loop.revindex }}{{ c ~ loop.last }}{% endfor %}", "2aFalse1bTrue"),
        ("{{ {'b': '<é>', 'a': 1} | tojson }}", '{"b": "<é>", "a": 1}'),
        ("{{ [1] | tojson(indent=1) }}", "[\n 1\n]"),
        ("a{% generation %}b{% endgeneration %}c", "abc"),
        ("{% for tool in tools %}a{% else %}{{ tools is none }}{% endfor %}", "True"),
        ("{{ '-' * 3 }}{{ 2 ** 3 + 2 * 1.5 }}", "---11.0"),
    ],
)
def test_the_language_is_that_of_transformers(source, text):
    assert render(source) == text


def test_a_template_can_read_the_date():
    assert re.fullmatch(r"2\d{3}-\d\d", render("{{ strftime_now('%Y-%m') }}"))


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ 1 / 0 }}", "division by zero"),
        ("{{ missing.name }}", "'missing' is undefined"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ 'a' * 10 ** 12 }}", "characters"),
        ("{{ 9 ** (9 ** 9) }}", "too large a number"),
        ("{% for _ in range(99) %}{{ 'a' * 1000000 }}{% endfor %}", "characters"),
        ("{% macro f(s) %}{{ f(s ~ s) }}{% endmacro %}{{ f('a') }}", "characters"),
        ("{% macro f(s) %}{{ f(s + s) }}{% endmacro %}{{ f('a') }}", "characters"),
        ("{% if %}", "does not compile (Expected an expression"),
        (None, "has no chat template: send a text prompt"),
    ],
)
def test_a_failure_is_a_template_error_in_its_own_words(source, words):
    assert words in failure(source)


@pytest.mark.parametrize(
    "source",
    [
        "{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{{ (f(n - 1) ~ f(n - 1)) if n }}{% endmacro %}{{ f(60) }}",
    ],
)
def test_a_template_that_loops_meets_the_deadline(source, monkeypatch):
    monkeypatch.setattr(sandbox, "RENDER_LIMIT_S", 0.01)
    assert "ran for more than 0.01 s" in failure(source)


def test_an_error_that_quotes_a_message_is_fit_for_the_wire():
    source = "{{ raise_exception(messages[-1].content) }}"
    assert failure(source, answer="So") == "the chat template failed: So "
    assert len(failure(source, question="a" * 100_000)) < 1100
