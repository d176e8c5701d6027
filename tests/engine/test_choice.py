"""A choice's short way for plain tokens gives what its parser would."""

from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from slotwise.engine.parser import TextParser
from slotwise.engine.request_state import RequestState
from slotwise_protocol.messages import Accepted, Submit
from slotwise_protocol.request import Options, Tokens

PIECES = [b"a", b"b", b"ab", b" c", b"cb", "é".encode(), b"\xc3", b"\xa9a", b""]
TOKENIZER = SimpleNamespace(
    piece=PIECES.__getitem__, shown=lambda token: PIECES[token] or b"<x>", end_tokens=frozenset()
)
TOKENS = st.integers(0, len(PIECES) - 1)


@given(
    st.lists(TOKENS, min_size=8, max_size=30),
    st.lists(st.sampled_from(["ba", "b c", "éa", "a<x>", "<x>b"]), max_size=2),
    st.lists(TOKENS, max_size=1),
)
def test_each_token_adds_what_the_parser_makes_of_it(tokens, stop, stop_token_ids):
    options = Options(stop=tuple(stop), stop_token_ids=tuple(stop_token_ids))
    state = RequestState(Submit(0, Tokens([0]), options), Accepted(0, [0], 0, 99, 0), TOKENIZER)
    (choice,), parser = state.unfinished.values(), TextParser(TOKENIZER, stop, stop_token_ids)
    for token in tokens:
        assert choice.parse(token) == (parser.push(token), parser.stopped)
        if parser.stopped:
            break
