"""What requests with one grammar share, and what they do not."""

import json
from contextlib import closing

import pytest
from llguidance import LLParserLimits

from slotwise import SlotwiseError
from slotwise.llama import grammar
from slotwise.llama.model import Model
from slotwise.llama.tokenizer import Tokenizer
from slotwise.settings import Settings
from slotwise.text.chat import ChatFormat
from slotwise.worker.rules import Rulebook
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


def test_equal_requests_share_one_compiled_grammar_and_free_ones_need_none(rulebook):
    assert rulebook.rules(None, None) is None
    assert rulebook.rules(None, Reading("begun")).grammars is None
    first, second = (rulebook.rules(JsonSchema(f'{{"const":{1}}}'), None) for _ in range(2))
    grammar.Guide(second.grammars, second.answers)
    assert first is second and first.grammars.cached.cache_info().misses == 1


def test_a_request_that_wears_out_the_shared_lexer_fails_alone(rulebook, monkeypatch):
    monkeypatch.setattr(grammar, "_LIMITS", LLParserLimits(max_lexer_states=100))
    rules = rulebook.rules(Regex("[ac]{0,500}b"), None)
    greedy, modest = (grammar.Guide(rules.grammars, rules.answers) for _ in range(2))
    feed(modest, b"aa")
    with pytest.raises(SlotwiseError, match="too many states"):
        feed(greedy, b"a" * 500)
    feed(modest, b"aab")
    late = grammar.Guide(rules.grammars, rules.answers)
    feed(late, b"ab")
    assert modest.done and late.done


def test_a_long_chain_of_references_compiles_from_any_thread(rulebook):
    chain = [{"$ref": f"#/$defs/{link + 1}"} for link in range(6000)] + [{"const": 7}]
    schema = json.dumps({"$ref": "#/$defs/0", "$defs": dict(enumerate(chain))})
    rules = rulebook.rules(JsonSchema(schema), None)
    feed(guide := grammar.Guide(rules.grammars, rules.answers), b"7")
    assert guide.done
