"""What loadtest.gpu does on hosts that tests do not have, and when its time runs out."""

import os
from argparse import Namespace
from types import SimpleNamespace

import pytest

from loadtest import gpu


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
    gpu._keep_to(devices)
    assert os.environ["CUDA_VISIBLE_DEVICES"] == kept


@pytest.mark.parametrize(("verdict", "passed"), [("whole", True), ("failed", False)])
def test_a_race_cut_short_is_judged_by_its_own_runs(
    tiny_model, tmp_path, monkeypatch, verdict, passed
):
    runs = [SimpleNamespace(verdict="failed")]

    def run(name, command):
        if name == "race":
            runs.append(SimpleNamespace(verdict=verdict))
            raise gpu.OutOfTime

    check = gpu.GpuCheck(
        Namespace(model=str(tiny_model()), out=tmp_path, scale=1, llama_server=None)
    )
    monkeypatch.setattr(gpu, "RaceResults", lambda path: SimpleNamespace(runs=runs))
    monkeypatch.setattr(check, "_run", run)
    finding = check.race()
    assert finding.passed == passed and "incomplete" in finding.text
