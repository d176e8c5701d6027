"""What a caller sees of loops and of labels' probabilities: in Python, over HTTP and in a job."""

import json
import os
import signal

import pytest

import slotwise
from slotwise.engine.core.loops import LOOP_TOKENS
from tests.cli import command
from tests.server import serving

STUCK = {"temperature": 0, "logit_bias": {ord("A"): 100}}
LABELS = ["1", "2", "3", "2"]


@pytest.fixture(scope="module")
def model(tiny_model):
    with slotwise.open(tiny_model(), threads=1, kv_tokens=4096) as opened:
        yield opened


def test_a_loop_ends_at_the_same_token_after_a_crash(model):
    with model.stream("x", **STUCK) as stream:
        next(stream)
        os.kill(model.pid, signal.SIGKILL)
        (choice,) = stream.answer().choices
    assert (choice.text, choice.finish_reason) == ("A" * LOOP_TOKENS, "repetition")
    bounded = model.generate("x", max_tokens=LOOP_TOKENS + 1, **STUCK)
    assert bounded.choices[0].finish_reason == "length"


def test_a_constrained_loop_has_no_value_unless_the_constraint_asks_for_it(model):
    assert "repeated itself" in model.generate("x", regex="A+B", **STUCK).error
    assert model.generate("x", regex="A{1100}", **STUCK).parsed == "A" * 1100
    assert model.generate("x", regex="0, " * 400).parsed == "0, " * 400
    assert model.generate("x", schema={"const": [0] * 400}).parsed == [0] * 400


def test_an_answer_has_probabilities_only_if_they_are_asked_for(model):
    answer = model.generate("x", choices=LABELS, probabilities=True, n=2)
    assert list(answer.probabilities) == ["1", "2", "3"]
    assert sum(answer.probabilities.values()) == pytest.approx(1)
    assert answer.text == max(answer.probabilities, key=answer.probabilities.get)
    assert answer.choices[1].probabilities == answer.probabilities
    assert model.generate("x", choices=LABELS).probabilities is None
    with pytest.raises(slotwise.SlotwiseError, match="probabilities: it needs choices"):
        model.generate("x", probabilities=True)
    with pytest.raises(slotwise.SlotwiseError, match="n times the choices"):
        model.generate("x", choices=list(map(str, range(101))), n=1000, probabilities=True)


def test_over_http_a_loop_has_a_reason_that_every_client_knows(tiny_model, model):
    messages = [{"role": "user", "content": "x"}]
    expected = model.generate(messages, choices=LABELS, probabilities=True).probabilities
    with serving(tiny_model()) as server:

        def ask(path, **body):
            return server.request("POST", path, {"messages": messages, **body}).data

        (choice,) = json.loads(ask("/v1/chat/completions", **STUCK))["choices"]
        assert (choice["finish_reason"], choice["stop_reason"]) == ("length", "repetition")
        named = {"model": tiny_model().stem, "stream": False}
        assert json.loads(ask("/api/chat", options=STUCK, **named))["done_reason"] == "length"
        judge = {"guided_choice": LABELS, "probabilities": True}
        whole = json.loads(ask("/v1/chat/completions", **judge))
        *_, last, _ = ask("/v1/chat/completions", stream=True, **judge).split(b"data: ")
    for reply in whole, json.loads(last):
        assert reply["choices"][0]["probabilities"] == pytest.approx(expected, abs=1e-3)


def test_a_job_writes_probabilities_that_sql_can_weigh(tiny_model, tmp_path):
    import duckdb

    source = command.write_rows(tmp_path / "in.jsonl", [{"prompt": ""}, {"prompt": "x"}])
    output = tmp_path / "out.parquet"
    flags = "--choice", 1, "--choice", 2, "--probabilities"
    command.slotwise("batch", tiny_model(), source, "-o", output, *flags)
    query = "SELECT probabilities['1'] + 2 * probabilities['2'], response FROM read_parquet(?)"
    failed, (score, label) = duckdb.execute(query, [str(output)]).fetchall()
    assert failed == (None, None) and 1 < score < 2 and round(score) == int(label)
