"""What scripts/build-llama decides and says. A stand-in for pip spares the compiling."""

import shutil
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parent.parent / "scripts/build-llama"
PIP = 'echo "$CMAKE_ARGS" > options; echo "  [1/2] Building"; echo "  [2/2] Linking"'
CARD = {"nvidia-smi": "echo GPU 0: H100"}


def build(folder, programs, **env):
    """On a machine that has only these programs, given as shell scripts, and the basic ones."""
    for name in ("bash", "cut", "dirname", "grep", "mktemp", "rm", "tee"):
        (folder / name).symlink_to(shutil.which(name))
    for name, text in ({"uname": "echo Linux", "python3": PIP} | programs).items():
        (folder / name).write_text(f"#!/bin/sh\n{text}\n")
        (folder / name).chmod(0o755)
    env |= {"PATH": str(folder), "CUDA_HOME": str(folder), "TMPDIR": str(folder)}
    return subprocess.run([SCRIPT, "wheels"], cwd=folder, env=env, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("programs", "cure"),
    [
        ({"apt-get": ""}, "apt-get install build-essential"),
        ({"dnf": ""}, "dnf install gcc-c++"),
        ({"uname": "echo Darwin", "c++": "exit 1"}, "xcode-select --install"),
    ],
)
def test_a_missing_compiler_is_named_with_its_cure(tmp_path, programs, cure):
    done = build(tmp_path, programs)
    assert done.returncode == 1 and cure in done.stderr
    assert not (tmp_path / "options").exists()


@pytest.mark.parametrize(
    ("programs", "env", "cuda", "said"),
    [
        (CARD | {"nvcc": ""}, {}, True, "for CUDA and the CPU"),
        (CARD | {"nvcc": ""}, {"CMAKE_ARGS": "-DGGML_CUDA=off"}, False, "for the CPU"),
        (CARD, {}, False, "nvcc is missing"),
        ({}, {"CMAKE_ARGS": "-DGGML_CUDA=ON"}, True, "for CUDA and the CPU"),
        ({"uname": "echo Darwin"}, {}, False, "for Metal and the CPU"),
        ({"nvcc": "", "nvidia-smi": "echo No devices; exit 6"}, {}, False, "for the CPU"),
        ({}, {"SOURCE_DATE_EPOCH": "1"}, False, "50% compiled"),
    ],
)
def test_cuda_is_built_where_there_is_a_card_and_a_toolkit(tmp_path, programs, env, cuda, said):
    done = build(tmp_path, {"c++": ""} | programs, **env)
    options = (tmp_path / "options").read_text()
    assert done.returncode == 0 and said in done.stderr
    assert "-DGGML_NATIVE=ON" in options and ("-DGGML_CUDA=ON" in options) == cuda


@pytest.mark.parametrize("output", ["a.cpp:1: error: no room", "nothing that tells"])
def test_a_failed_build_shows_its_error_and_keeps_its_log(tmp_path, output):
    done = build(tmp_path, {"c++": "", "python3": f"echo {output}; exit 1"})
    log = Path(done.stderr.split()[-1].removesuffix("."))
    assert done.returncode == 1 and log.read_text() == f"{output}\n"
    assert (output in done.stderr) == ("error" in output)
