"""slotwise batch, on OpenAI batch lines."""

import json

from tests.cli.command import read_rows, slotwise, write_rows


def line(name, prompt="a"):
    body = {"model": "gpt-4o", "prompt": prompt, "max_tokens": 2, "logit_bias": {"65": 100}}
    return {"custom_id": name, "method": "POST", "url": "/v1/completions", "body": body}


def test_lines_yield_results_and_failed_ones_are_retried(tiny_model, tmp_path):
    output = tmp_path / "out.jsonl"
    lines = "\n".join(map(json.dumps, [line("a"), line("b", "x" * 100), line("c")])).encode()
    command = ("batch", tiny_model(), "-", "-o", output)
    run = slotwise(*command, "--ctx", 64, stdin=lines)
    assert run.returncode == 3
    assert "1 failed (1 context_length_exceeded)" in run.stderr
    before = read_rows(output)
    statuses = [(row["custom_id"], row["response"]["status_code"]) for row in before]
    assert statuses == [("a", 200), ("b", 400), ("c", 200)]
    assert slotwise(*command, "--retries", 1, stdin=lines).returncode == 0
    after = read_rows(output)
    assert after[::2] == before[::2]
    assert [row["response"]["body"]["choices"][0]["text"] for row in after] == ["AA"] * 3


def test_refusals_come_before_the_model(tmp_path):
    source = write_rows(tmp_path / "in.jsonl", [line("a"), line("a")])
    command = ("batch", tmp_path / "none.gguf", source, "-o", tmp_path / "out.jsonl")
    run = slotwise(*command, "--temperature", 0.8)
    assert (run.returncode, "--temperature" in run.stderr) == (2, True)
    run = slotwise(*command)
    assert run.returncode == 1
    assert "row 2 repeats the custom_id 'a' of row 1" in run.stderr
    assert list(tmp_path.iterdir()) == [source]
