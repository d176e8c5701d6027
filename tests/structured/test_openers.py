"""A model that would indent its JSON is kept from a lone bracket, but from no text."""

import json
from contextlib import closing

import pytest

from slotwise.engine.constraints import ConstraintCompiler
from slotwise.engine.grammar import GrammarMatcher
from slotwise.llama.tokenizer import LlamaTokenizer
from slotwise.llama.weights import Placement, Weights
from slotwise.text.chat import ChatFormat
from slotwise_protocol.request import JsonSchema, Regex


def listing(kind):
    items = {"type": "array", "items": {"type": kind}}
    return JsonSchema(json.dumps({"properties": {"a": items}, "required": ["a"], "type": "object"}))


@pytest.fixture(scope="module")
def allowed(smollm):
    with closing(Weights(smollm, Placement(), dry=True)) as model:
        tokenizer = LlamaTokenizer(model.pointer)
        compiler = ConstraintCompiler(tokenizer, ChatFormat("{{messages}}", None, None))

        def among(constraint, text, pieces):
            matcher = GrammarMatcher(compiler.rules(constraint, None).answers)
            for token in tokenizer.encode(text):
                matcher.take(token)
            mask = int.from_bytes(matcher.allowed(), "little")
            tokens = {piece: tokenizer.encode(piece) for piece in pieces}
            return {piece for piece, (token,) in tokens.items() if mask >> token & 1}

        yield among


@pytest.mark.parametrize(
    ("constraint", "text", "expected"),
    [
        (listing("string"), '{"a":', {' ["', " []"}),
        (listing("object"), '{"a":', {" [{", " []"}),
        (listing("integer"), '{"a":', {" [", " []"}),
        (listing("string"), '{"a": ["see', {" [", ' ["', " []", " [{", "[", "{", '{"', '["', "{}"}),
        (JsonSchema('{"type": "object"}'), "", {'{"', "{}"}),
        # This vocabulary has no token for an empty list without the space.
        (JsonSchema('{"type": "array", "items": {"type": "string"}}'), "", {"[", '["'}),
        (Regex(r'\[("|x)'), "", {"[", '["'}),
    ],
)
def test_a_lone_bracket_is_allowed_only_where_some_text_needs_it(
    allowed, constraint, text, expected
):
    pieces = " [", ' ["', " []", " [{", "[", '["', "{", '{"', "{}"
    assert allowed(constraint, text, pieces) == expected
