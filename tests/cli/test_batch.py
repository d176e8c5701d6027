import os
import resource
import signal
import time

import pytest

from tests.cli.command import (
    SAY_A,
    alive,
    children,
    finish,
    read_rows,
    slotwise,
    start,
    wait_for_rows,
    write_rows,
)


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def thousand(tmp_path, tiny_model, output):
    rows = [{"id": i, "prompt": f"question {i}"} for i in range(1000)]
    source = write_rows(tmp_path / "in.jsonl", rows)
    return ("batch", tiny_model(), source, "-o", output, "--max-tokens", 6, *SAY_A)


def assert_whole(output):
    assert [(row["id"], row["response"]) for row in read_rows(output)] == [
        (i, "AAAAAA") for i in range(1000)
    ]


def test_bad_rows_fail_alone(tmp_path, tiny_model, output):
    source = tmp_path / "in.jsonl"
    source.write_text(
        '{"id": 1, "prompt": "hi"}\n'
        '{"id": 2, "prompt": "torn\n'
        '{"id": 3, "question": "hi"}\n'
        f'{{"id": 4, "prompt": "{"x" * 100}"}}\n'
        '{"id": 5, "messages": [{"role": "wizard", "content": "hi"}]}\n'
        '{"id": 6, "messages": [{"role": "user", "content": "hello"}]}\n'
    )
    done = slotwise("batch", tiny_model(), source, "-o", output, "--ctx", 32, *SAY_A)
    first, *bad, last = read_rows(output)
    assert (done.returncode, done.stdout) == (3, b"")
    assert first == {
        "id": 1,
        "prompt": "hi",
        "response": "A" * 11,
        "finish_reason": "length",
        "usage": {"prompt_tokens": 21, "completion_tokens": 11, "truncated_tokens": 0, "shifts": 0},
        "error": None,
    }
    assert (last["id"], last["response"]) == (6, "A" * 8)
    causes = ["broken JSON", "'question'", "119", "unknown role: wizard"]
    for number, (row, cause) in enumerate(zip(bad, causes, strict=True), 2):
        assert row["response"] is None
        assert row["error"].startswith(f"row {number}: ")
        assert cause in row["error"]
        assert row["error"] in done.stderr
    assert "4 failed" in done.stderr
    assert "1 context_length_exceeded" in done.stderr


def test_standard_input_with_a_template_and_choices(tiny_model, output):
    flags = ("--prompt", "Q: {{q}}", "--system", "S", "-n", 2, "--output-column", "a", "--seed", 1)
    done = slotwise(
        *("batch", tiny_model(), "-", "-o", output, "--ignore-eos", *flags),
        stdin=b'{"q": "x"}\n' * 2,
        env={"SLOTWISE_MAX_TOKENS": "12"},
    )
    rows = read_rows(output)
    assert done.returncode == 0
    assert [row["choice"] for row in rows] == [0, 1, 0, 1]
    assert len({row["a"] for row in rows}) == 4
    assert {row["usage"]["prompt_tokens"] for row in rows} == {34}
    assert "68 prompt tokens and 48 generated" in done.stderr


def test_killed_half_way_then_run_again(thousand, output):
    process = start(*thousand, "--slots", 1)
    wait_for_rows(process, output, 450)
    runners = children(process)
    process.kill()
    finish(process)
    before = output.read_bytes()
    assert before.count(b"\n") < 1000
    while any(map(alive, runners)):
        time.sleep(0.02)

    done = slotwise(*thousand, "--kv-tokens", 1024)
    assert done.returncode == 0
    assert "Resuming" in done.stderr
    assert output.read_bytes().startswith(before)
    assert_whole(output)

    files = {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in output.parent.iterdir()}
    again = slotwise(*thousand)
    assert again.returncode == 0
    assert "Nothing to run" in again.stderr
    assert "Loaded" not in again.stderr
    assert files == {p: (p.stat().st_mtime_ns, p.read_bytes()) for p in output.parent.iterdir()}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_no_process_and_no_false_failure(thousand, output, number):
    process = start(*thousand, "--slots", 1, "--max-tokens", 200)
    wait_for_rows(process, output, 1)
    runners = children(process)
    os.killpg(process.pid, number)  # as a terminal does
    done = finish(process)
    assert done.returncode == 128 + number
    assert "resumes" in done.stderr
    assert not any(map(alive, runners))
    assert {row["response"] for row in read_rows(output)} == {"A" * 200}


def test_a_full_disk_loses_nothing(thousand, output):
    def fill_at_100_kb():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    done = slotwise(*thousand, preexec_fn=fill_at_100_kb)
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].startswith(f"slotwise: {output}")
    assert slotwise(*thousand).returncode == 0
    assert_whole(output)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("MODEL in.jsonl -o old.jsonl --overwrite --prompt {{nope}}", "'nope' is undefined"),
        ("gone.gguf in.jsonl -o old.jsonl --overwrite", "gone.gguf"),
        ("junk.gguf in.jsonl -o old.jsonl --overwrite", "junk.gguf"),
        ("gone.gguf in.jsonl -o new.jsonl", "gone.gguf"),
        ("MODEL gone.jsonl -o new.jsonl", "gone.jsonl: No such file"),
        ("MODEL in.jsonl -o no/new.jsonl", "no/new.jsonl: No such file"),
        ("MODEL in.jsonl -o ./in.jsonl --overwrite", "would destroy the input"),
        ("MODEL in.jsonl -o old.jsonl", "is not this job's"),
        ("MODEL table.csv -o new.jsonl", "CSV"),
    ],
)
def test_a_bad_job_stops_in_one_line_and_harms_nothing(tmp_path, tiny_model, arguments, cause):
    write_rows(tmp_path / "in.jsonl", [{"prompt": "hi"}])
    for name in ("old.jsonl", "junk.gguf", "table.csv"):
        (tmp_path / name).write_text("id,prompt\n1,hi\n")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    words = [tiny_model() if word == "MODEL" else word for word in arguments.split()]
    done = slotwise("batch", *words, cwd=tmp_path)
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert cause in line
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
