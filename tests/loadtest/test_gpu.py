"""loadtest.gpu rehearsed on a CPU, and what it does on hosts that tests do not have."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from loadtest.gpu import checks
from loadtest.gpu.exactness import ExactnessCheck
from loadtest.race.random_model import Dimensions, write_model


@pytest.fixture
def rehearse(tmp_path):
    write_model(model := tmp_path / "toy.gguf", Dimensions(2, 128, 256, 2, 1, 20_000))

    def run(*flags, **env):
        command = [sys.executable, "-m", "loadtest.gpu", model, "--out", tmp_path, "--scale=0.03"]
        done = subprocess.run(
            [*command, *flags],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"SLOTWISE_THREADS": "1"} | env,
            capture_output=True,
            text=True,
        )
        assert done.stdout == (tmp_path / "report.md").read_text(), done.stderr
        return done

    return run


def test_named_workloads_run_and_exactness_is_not_asked_of_ggml(rehearse, tmp_path):
    flags = "--only", "race", "exactness", "--workloads", "fewshot", "wide"
    done = rehearse(*flags, SLOTWISE_KERNELS="ggml")
    assert done.returncode == 0, done.stdout
    assert "| exactness | skipped |" in done.stdout and "memory" not in done.stdout
    fewshot, wide = map(json.loads, (tmp_path / "speeds.jsonl").read_text().splitlines())
    assert (fewshot["workload"], fewshot["server"]) == ("fewshot", "slotwise")
    assert wide["output_tokens"] == 61 * 4 and "The whole command took" in wide["notes"]
    assert all(run["notes"].startswith("ggml's kernels") for run in (fewshot, wide))


def test_a_check_that_time_cut_short_fails(rehearse):
    done = rehearse("--only", "overload", "--minutes=0.01")
    assert done.returncode == 1 and "| overload | FAILED |" in done.stdout
    assert "Time ran out" in done.stdout and "Traceback" not in done.stderr


class ScoringEndpoint:
    """Its scores follow from the prompt, but for one last bit in requests with this salt."""

    def __init__(self, salt):
        self._salt = f"exactness {salt}"

    def fetch(self, path, body, timeout_s):
        error = 1e-12 * (body["cache_salt"] == self._salt)
        columns = {"tokens": ["a", "b"], "top_logprobs": [{}, {}]}
        choices = [
            {"logprobs": columns | {"token_logprobs": [-len(prompt), -1 + error]}}
            for prompt in body["prompt"]
        ]
        usage = {"prompt_tokens_details": {"cached_tokens": 1}}
        return json.dumps({"choices": choices, "usage": usage})


@pytest.mark.parametrize(
    ("salt", "result", "words"),
    [
        (None, "passed", "8 tokens"),
        ("crowd", "FAILED", "in a crowd, prompt 1 from token 1 by 1.0e-12"),
        ("sharing", "FAILED", "in a crowd on one prefix"),
        ("halves", "FAILED", "on a cached half"),
    ],
)
def test_exactness_fails_on_the_least_difference(salt, result, words):
    finding = ExactnessCheck(ScoringEndpoint(salt), 0.1).run()
    assert finding.result == result and words in finding.text


@pytest.mark.parametrize(
    ("listed", "devices", "kept"),
    [
        ("", ["CUDA3"], "3"),
        ("5,GPU-ab,7", ["CUDA2", "CUDA1"], "GPU-ab,7"),
        ("1", ["Vulkan0"], "1"),
    ],
)
def test_only_the_planned_cards_stay_visible(monkeypatch, listed, devices, kept):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    checks._keep_to(devices)
    assert os.environ["CUDA_VISIBLE_DEVICES"] == kept
