"""The examples and the snippets of the Python manual run as they stand."""

import json
import re
import runpy
import sys
from functools import partial
from pathlib import Path

import slotwise

ROOT = Path(__file__).parent.parent
# The default pool takes longer to set up than these runs take.
SMALL = {"kv_tokens": 2048, "slots": 2}


def run(example, model, monkeypatch, capsys, *flags):
    path = str(ROOT / "examples" / example)
    monkeypatch.setattr(sys, "argv", [path, "--model", str(model), "--threads", "1", *flags])
    monkeypatch.setattr(slotwise, "open", partial(slotwise.open, **SMALL))
    runpy.run_path(path, run_name="__main__")
    out, err = capsys.readouterr()
    return [json.loads(line) for line in out.splitlines()], err


def test_instruction_expansion(smollm, monkeypatch, capsys):
    flags = "--limit", "1", "--max-tokens", "4"
    (row,), err = run("expand_instructions.py", smollm, monkeypatch, capsys, *flags)
    assert len(row["instruction"]) >= 20 and row["response"]
    assert row["instruction"] not in (ROOT / "examples/data/seed_tasks.jsonl").read_text()
    assert err == "Made 1 tasks from 8 seeds.\n"


def test_rejection_sampling_keeps_only_right_answers(smollm, monkeypatch, capsys, tmp_path):
    problems = [
        {"question": "What is 2 times 5, plus 1?", "answer": "10 + 1 = 11\n#### 11"},
        {"question": "What am I thinking of?", "answer": "#### 70,413"},
        {"question": "Past the limit", "answer": 0},
    ]
    path = tmp_path / "problems.jsonl"
    path.write_text("\n".join(map(json.dumps, problems)))
    flags = "--input", str(path), "--limit", "2", "-n", "2", "--max-tokens", "40"
    rows, err = run("rejection_sampling.py", smollm, monkeypatch, capsys, *flags)
    assert {(row["question"], row["answer"]) for row in rows} == {(problems[0]["question"], 11)}
    assert err == f"Kept {len(rows)} solutions to 1 of 2 problems.\n"


def test_the_manual(tiny_model, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    manual = (ROOT / "docs/python.md").read_text()
    code = "\n".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL))
    code = code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(tiny_model()))
    for name in ("open", "load"):
        monkeypatch.setattr(slotwise, name, partial(getattr(slotwise, name), threads=1, **SMALL))
    names = {"__name__": __name__}
    exec(compile(code, "python.md", "exec"), names)
    assert names["verdict"] in ("yes", "no") and len(names["year"]) == 4
    assert {row["topic"] for row in names["best"]} == {"rivers", "bees"}
    assert names["vectors"].shape == (2, 64)
