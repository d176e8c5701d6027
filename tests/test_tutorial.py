"""The tutorial runs as it is written, but on the smallest model."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

PAGE = (Path(__file__).parent.parent / "docs/tutorial.md").read_text().replace("-1.7B-", "-135M-")
SHELL = re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)
LOAD, PROGRAM = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
ROWS_MAY_FAIL = 'slotwise() { command slotwise "$@" || [ $? = 3 ]; }\n'
WAYS = {
    "shell": ["bash", "-ec", ROWS_MAY_FAIL + "".join(SHELL)],
    "python": ["bash", "-ec", f'{SHELL[0]}"$0" -c "$1"', sys.executable, PROGRAM],
}


def test_the_program_is_short():
    assert len(PROGRAM.splitlines()) < 30


@pytest.mark.parametrize("way", WAYS)
def test_it_makes_chats_that_datasets_loads(way, smollm, tmp_path, monkeypatch):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    # Other tests run beside this one, and threads that share a core are very slow.
    one_core = (
        ["taskset", "-c", str(max(os.sched_getaffinity(0)))] if sys.platform == "linux" else []
    )

    def run():
        command = [*one_core, *WAYS[way]]
        done = subprocess.run(
            command, cwd=tmp_path, env=os.environ | {"PATH": path}, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return {file: file.read_bytes() for file in tmp_path.glob("*.jsonl")}

    assert run() == run()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    # Or it would report the load to Hugging Face.
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    exec(LOAD, names := {})
    assert 1 <= len(names["chats"]) <= 8
    for messages in names["chats"]["messages"]:
        assert [turn["role"] for turn in messages] == ["system", *["user", "assistant"] * 2]
        assert all(turn["content"] for turn in messages) and messages[3]["content"].endswith("?")
