"""What requests with one grammar share, and what they do not."""

import json
from contextlib import closing

import pytest
from llguidance import LLParserLimits

from slotwise import SlotwiseError
from slotwise.engine import constraints as rules_module
from slotwise.engine import grammar
from slotwise.engine.constraints import ConstraintCompiler
from slotwise.engine.parser import OutputParser
from slotwise.engine.threads import deep_thread
from slotwise.llama.model import LlamaModel
from slotwise.llama.tokenizer import LlamaTokenizer
from slotwise.settings import Settings
from slotwise.text.chat import ChatFormat
from slotwise_protocol.messages import Reading
from slotwise_protocol.request import JsonSchema, Regex


@pytest.fixture
def compiler(tiny_model):
    with closing(LlamaModel(tiny_model(), Settings())) as model:
        yield ConstraintCompiler(LlamaTokenizer(model.pointer), ChatFormat("<think>", None, None))


def feed(matcher, text):
    for token in text:
        matcher.allowed()
        matcher.take(token)


@pytest.fixture
def compiled(monkeypatch):
    """The source of each grammar that is compiled."""
    sources, compile_ = [], grammar.GrammarCompiler.compile
    spy = lambda self, source: sources.append(source) or compile_(self, source)  # noqa: E731
    monkeypatch.setattr(grammar.GrammarCompiler, "compile", spy)
    return sources


def constant(value):
    return JsonSchema(f'{{"const":{value}}}')


def test_equal_requests_share_one_compiled_grammar_and_free_ones_need_none(compiler, compiled):
    assert compiler.rules(None, None) is None
    assert compiler.rules(None, Reading("begun")).answers == () and compiled == []
    first, second = (compiler.rules(constant(1), None) for _ in range(2))
    assert first is second and len(compiled) == 1


def test_a_schema_for_each_row_is_compiled_once_and_at_intake(compiler, compiled):
    rows = [compiler.rules(constant(row), Reading("possible")) for row in range(80)]
    assert compiler.rules(constant(0), None).answers == rows[0].answers
    # The thinking's tag and the gap after it have a grammar too.
    assert len(compiled) == 82
    for row, rules in enumerate(rows):
        parser = OutputParser(compiler._tokenizer, (), rules, str)
        for token in b"<think>a</think>\n\n%d" % row:
            feed(parser.matcher, [token] if parser.matcher else [])
            parser.push(token)
        assert parser.stopped
    assert len(compiled) == 82


def test_a_bad_grammar_is_compiled_once_and_evicts_no_other(compiler, compiled):
    compiler.rules(constant(1), None)
    for _ in range(3):
        with pytest.raises(SlotwiseError, match="unclosed group"):
            compiler.rules(Regex("(a"), None)
    compiler.rules(constant(1), None)
    assert len(compiled) == 2


def test_grammars_that_no_request_holds_make_room(compiler, monkeypatch):
    monkeypatch.setattr(rules_module, "MAX_HELD_SOURCE_BYTES", 10_000)
    held = [compiler.rules(constant(row), None) for row in range(5)]
    assert not compiler.make_room()
    held.pop()
    assert compiler.make_room()


def test_a_request_that_wears_out_the_shared_lexer_fails_alone(compiler, monkeypatch):
    monkeypatch.setattr(grammar, "_LIMITS", LLParserLimits(max_lexer_states=100))
    rules = compiler.rules(Regex("[ac]{0,500}b"), None)
    greedy, modest = (grammar.GrammarMatcher(rules.answers) for _ in range(2))
    feed(modest, b"aa")
    with pytest.raises(SlotwiseError, match="too many states"):
        feed(greedy, b"a" * 500)
    feed(modest, b"aab")
    late = grammar.GrammarMatcher(rules.answers)
    feed(late, b"ab")
    assert modest.done and late.done


@pytest.mark.parametrize(("answers", "renewals"), [(1, 0), (50, grammar.MAX_RENEWALS)])
def test_answers_that_all_wear_it_out_cannot_keep_the_step_thread_compiling(
    compiler, compiled, monkeypatch, answers, renewals
):
    monkeypatch.setattr(grammar, "_LIMITS", LLParserLimits(max_lexer_states=100))
    rules = compiler.rules(Regex("[ac]{0,500}b"), None)
    for matcher in [grammar.GrammarMatcher(rules.answers) for _ in range(answers)]:
        with pytest.raises(SlotwiseError, match="too many states"):
            feed(matcher, b"a" * 500)
    assert len(compiled) == 1 + renewals
    feed(late := grammar.GrammarMatcher(compiler.rules(Regex("[ac]{0,500}b"), None).answers), b"ab")
    assert late.done


def test_the_longest_chain_of_references_fits_the_stack(compiler):
    chain = [{"$ref": f"#/$defs/{link + 1}"} for link in range(8500)] + [{"const": 7}]
    schema = {"$ref": "#/$defs/0", "$defs": dict(enumerate(chain))}
    constraint = JsonSchema(json.dumps(schema, separators=(",", ":")))
    rules = deep_thread(compiler.rules, constraint, None).result()
    feed(matcher := grammar.GrammarMatcher(rules.answers), b"7")
    assert matcher.done
