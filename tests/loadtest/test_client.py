import json
from dataclasses import replace

import pytest

from loadtest.answers import AnswerChecker, NotWhole, OllamaChecker
from loadtest.client import ENDLESS, Endpoint, LoadClient, Patience
from loadtest.prompts import LoadRequest
from tests.loadtest.mock_server import DONE, HANG, ending, event, head, mock_server, piece, plain

REQUEST = LoadRequest(1, "Why?", max_tokens=2, system="Be brief.")
A, END = piece("a"), piece("é", "length")
SHORT = "fewer tokens than were asked for"
CUT = "the connection closed in the middle of the body"


def ask(script, exact=True, patience=ENDLESS, deadline_s=30, **fields):
    with mock_server(lambda _: script) as server:
        client = LoadClient(Endpoint(server.url), "mock", exact, deadline_s)
        outcome = client.ask(replace(REQUEST, **fields), patience)
        assert HANG not in script or server.client_left.wait(30)
    return outcome


def test_whole_answers():
    streamed = ask([head(), b": ping\n\n", A, END, ending(2)])
    assert (streamed.verdict, streamed.prompt_tokens, streamed.output_tokens) == ("whole", 7, 2)
    assert streamed.sent_at <= streamed.first_token_at <= streamed.ended_at
    at_once = ask([head(), plain(2)], kind="plain")
    assert (at_once.verdict, at_once.output_tokens, at_once.first_token_s) == ("whole", 2, None)


def test_a_stream_may_be_split_at_any_byte():
    answer = AnswerChecker(REQUEST, exact=True)
    for byte in (piece("") + A + END + ending(2)).replace(b"\n", b"\r\n"):
        answer.feed(bytes([byte]))
    assert (answer.finish().completion_tokens, answer.pieces) == (2, 2)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ([A], "the stream ended without [DONE]"),
        ([A, END, ending(2).removesuffix(DONE)], "the stream ended without [DONE]"),
        ([A, A, ending(2)], "a choice has no finish_reason"),
        ([A, event({"error": "boom"}), END, ending(2)], 'an error event: "boom"'),
        ([A, b"error: boom\n\n"], "an error event: boom"),
        ([END, ending(1)], SHORT),
        ([piece("a", "stop"), ending(1)], SHORT),
        ([A, A, END, ending(3)], "more tokens than were asked for"),
        ([A, END, DONE], "no usage"),
        ([A, END, ending(2).replace(b"9", b"8")], "the usage does not add up"),
        ([A, END.replace("é".encode(), b"\xc3"), ending(2)], "invalid UTF-8"),
        ([A[:20] + b"\n\n", END, ending(2)], "invalid JSON, or not a chat answer"),
        ([END, A, ending(2)], "a choice went on after its finish_reason"),
        ([A, END, ending(2), A], "data after [DONE]"),
        ([A, piece("a", "abort"), ending(2)], "finish_reason 'abort'"),
        ([piece("a", index=1)], "a choice that was not asked for"),
    ],
)
def test_a_faulty_stream_is_lost(body, reason):
    outcome = ask([head(), *body])
    assert (outcome.verdict, outcome.reason) == ("lost", reason)


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ([head(), plain(1)], SHORT),
        ([head(), plain(2, reason=None)], "a choice has no finish_reason"),
        ([head(), plain(2)[:-1]], "invalid JSON, or not a chat answer"),
        ([head(200, "Content-Length: 999"), plain(2)], CUT),
        ([head(200, "Transfer-Encoding: chunked"), b"1\r\n{\r\n"], CUT),
        ([head(500, "Retry-After: 1") + b"oops"], "HTTP 500: oops"),
        ([head(429)], "HTTP 429 without a valid Retry-After"),
        ([head(503, "Retry-After: soon")], "HTTP 503 without a valid Retry-After"),
        ([], "RemoteDisconnected: Remote end closed connection without response"),
    ],
)
def test_a_faulty_response_is_lost(script, reason):
    outcome = ask(script, kind="plain")
    assert (outcome.verdict, outcome.reason) == ("lost", reason)


def test_every_choice_must_finish():
    both = [head(), A, END, piece("a", index=1), piece("a", "length", index=1), ending(4)]
    assert ask(both, choices=2).verdict == "whole"
    assert ask(both[:4] + both[5:], choices=2).reason == "a choice has no finish_reason"


def test_a_server_without_ignore_eos_may_stop_but_not_cut():
    assert ask([head(), piece("a", "stop"), ending(1)], exact=False).verdict == "whole"
    assert ask([head(), piece("a", "length"), ending(1)], exact=False).reason == SHORT


@pytest.mark.parametrize(
    ("status", "header", "wait_s"), [(429, "3", 3), (503, "Sun, 06 Nov 1994 08:49:37 GMT", 0)]
)
def test_a_retryable_refusal_is_no_loss(status, header, wait_s):
    outcome = ask([head(status, f"Retry-After: {header}")])
    assert (outcome.verdict, outcome.retry_after_s) == ("refused", wait_s)


@pytest.mark.parametrize("script", [[HANG], [head(), A, HANG]])
def test_a_hang_is_lost(script):
    outcome = ask(script, deadline_s=0.1)
    assert (outcome.verdict, outcome.reason) == ("lost", "no end within 0.1 s")


@pytest.mark.parametrize(
    ("script", "patience", "reason"),
    [
        ([HANG], Patience(wait_s=0.05), "before the first token"),
        ([head(), piece(""), HANG], Patience(wait_s=0.05), "before the first token"),
        ([head(), A, A, HANG], Patience(pieces=2), "mid-stream"),
    ],
)
def test_an_impatient_user_closes_its_socket(script, patience, reason):
    outcome = ask(script, patience=patience)
    assert (outcome.verdict, outcome.reason) == ("left", reason)


def test_a_prompt_that_the_server_counts_otherwise_is_lost():
    assert ask([head(), A, END, ending(2)], tokens=(1,) * 7).verdict == "whole"
    outcome = ask([head(), A, END, ending(2)], tokens=(1,) * 8)
    assert outcome.reason == "a prompt of 8 tokens was read as 7"


@pytest.mark.parametrize(
    ("last", "fault"),
    [
        ({"done_reason": "stop", "eval_count": 1}, None),
        ({"done_reason": "length", "eval_count": 1}, SHORT),
        ({"response": "b"}, "no finish_reason"),
    ],
)
def test_ollama_may_stop_early_but_not_be_cut(last, fault):
    answer = OllamaChecker(REQUEST, exact=False)
    answer.feed(b'{"response": "a"}\n%b\n' % json.dumps(last | {"prompt_eval_count": 7}).encode())
    if fault:
        with pytest.raises(NotWhole, match=fault):
            answer.finish()
    else:
        assert (answer.finish().completion_tokens, answer.texts) == (1, ["a"])
