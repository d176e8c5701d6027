"""What requests with one grammar share, and what they do not."""

import json
from contextlib import closing

import pytest
from llguidance import LLParserLimits

from slotwise import SlotwiseError
from slotwise.engine import constraints as rules_module
from slotwise.engine import grammar
from slotwise.engine.constraints import Rulebook
from slotwise.engine.parser import Reader
from slotwise.engine.threads import deep_thread
from slotwise.llama.model import Model
from slotwise.llama.tokenizer import Tokenizer
from slotwise.settings import Settings
from slotwise.text.chat import ChatFormat
from slotwise_protocol.messages import Reading
from slotwise_protocol.request import JsonSchema, Regex


@pytest.fixture
def rulebook(tiny_model):
    with closing(Model(tiny_model(), Settings())) as model:
        yield Rulebook(Tokenizer(model.pointer), ChatFormat("<think>", None, None))


def feed(guide, text):
    for token in text:
        guide.allowed()
        guide.take(token)


@pytest.fixture
def compiled(monkeypatch):
    """The source of each grammar that is compiled."""
    sources, compile_ = [], grammar.Grammars.compile
    spy = lambda self, source: sources.append(source) or compile_(self, source)  # noqa: E731
    monkeypatch.setattr(grammar.Grammars, "compile", spy)
    return sources


def constant(value):
    return JsonSchema(f'{{"const":{value}}}')


def test_equal_requests_share_one_compiled_grammar_and_free_ones_need_none(rulebook, compiled):
    assert rulebook.rules(None, None) is None
    assert rulebook.rules(None, Reading("begun")).answers == () and compiled == []
    first, second = (rulebook.rules(constant(1), None) for _ in range(2))
    assert first is second and len(compiled) == 1


def test_a_schema_for_each_row_is_compiled_once_and_at_intake(rulebook, compiled):
    rows = [rulebook.rules(constant(row), Reading("possible")) for row in range(80)]
    assert rulebook.rules(constant(0), None).answers == rows[0].answers
    # The thinking's tag and the gap after it have a grammar too.
    assert len(compiled) == 82
    for row, rules in enumerate(rows):
        reader = Reader(rulebook._tokenizer, (), rules, str)
        for token in b"<think>a</think>\n\n%d" % row:
            feed(reader.guide, [token] if reader.guide else [])
            reader.push(token)
        assert reader.stopped
    assert len(compiled) == 82


def test_a_bad_grammar_is_compiled_once_and_evicts_no_other(rulebook, compiled):
    rulebook.rules(constant(1), None)
    for _ in range(3):
        with pytest.raises(SlotwiseError, match="unclosed group"):
            rulebook.rules(Regex("(a"), None)
    rulebook.rules(constant(1), None)
    assert len(compiled) == 2


def test_grammars_that_no_request_holds_make_room(rulebook, monkeypatch):
    monkeypatch.setattr(rules_module, "MAX_HELD_SOURCE_BYTES", 10_000)
    held = [rulebook.rules(constant(row), None) for row in range(5)]
    assert not rulebook.make_room()
    held.pop()
    assert rulebook.make_room()


def test_a_request_that_wears_out_the_shared_lexer_fails_alone(rulebook, monkeypatch):
    monkeypatch.setattr(grammar, "_LIMITS", LLParserLimits(max_lexer_states=100))
    rules = rulebook.rules(Regex("[ac]{0,500}b"), None)
    greedy, modest = (grammar.Guide(rules.answers) for _ in range(2))
    feed(modest, b"aa")
    with pytest.raises(SlotwiseError, match="too many states"):
        feed(greedy, b"a" * 500)
    feed(modest, b"aab")
    late = grammar.Guide(rules.answers)
    feed(late, b"ab")
    assert modest.done and late.done


@pytest.mark.parametrize(("answers", "renewals"), [(1, 0), (50, grammar.MAX_RENEWALS)])
def test_answers_that_all_wear_it_out_cannot_keep_the_step_thread_compiling(
    rulebook, compiled, monkeypatch, answers, renewals
):
    monkeypatch.setattr(grammar, "_LIMITS", LLParserLimits(max_lexer_states=100))
    rules = rulebook.rules(Regex("[ac]{0,500}b"), None)
    for guide in [grammar.Guide(rules.answers) for _ in range(answers)]:
        with pytest.raises(SlotwiseError, match="too many states"):
            feed(guide, b"a" * 500)
    assert len(compiled) == 1 + renewals
    feed(late := grammar.Guide(rulebook.rules(Regex("[ac]{0,500}b"), None).answers), b"ab")
    assert late.done


def test_the_longest_chain_of_references_fits_the_stack(rulebook):
    chain = [{"$ref": f"#/$defs/{link + 1}"} for link in range(8500)] + [{"const": 7}]
    schema = {"$ref": "#/$defs/0", "$defs": dict(enumerate(chain))}
    constraint = JsonSchema(json.dumps(schema, separators=(",", ":")))
    rules = deep_thread(rulebook.rules, constraint, None).result()
    feed(guide := grammar.Guide(rules.answers), b"7")
    assert guide.done
