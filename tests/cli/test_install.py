"""What docs/install.md promises: a quick --help, completion, and a unit that drains."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from slotwise.cli.main import app
from slotwise.cli.serve import ServingFlags
from tests.cli.command import slotwise

COMMANDS = sorted(typer.main.get_command(app).commands)
HEAVY = {"aiohttp", "anyio", "asyncio", "duckdb", "gguf", "huggingface_hub", "jinja2", "llama_cpp"}
HEAVY |= {"llguidance", "numpy", "openpyxl", "psutil", "pynvml", "ray", "rich", "uvloop"}


@pytest.mark.parametrize("command", COMMANDS)
def test_a_commands_help_imports_nothing_heavy(command):
    done = slotwise(command, "--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.stdout.startswith(f"Usage: slotwise {command}".encode())
    assert "typer" in imported
    assert not imported & HEAVY


def complete(shell, line):
    words = {
        "COMP_WORDS": line,
        "COMP_CWORD": str(line.count(" ")),
        "_TYPER_COMPLETE_ARGS": line,
        "_TYPER_COMPLETE_FISH_ACTION": "get-args",
    }
    return slotwise(env={"_SLOTWISE_COMPLETE": f"complete_{shell}"} | words).stdout.decode().strip()


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
@pytest.mark.parametrize(
    ("line", "word"), [("slotwise se", "serve"), ("slotwise serve --kv-type q8", "q8_0")]
)
def test_words_complete(shell, line, word):
    assert word in complete(shell, line)


@pytest.mark.parametrize(
    ("shell", "ask_for_files"), [("bash", ""), ("zsh", "_files"), ("fish", "")]
)
@pytest.mark.parametrize("start", ["batch mo", "batch m.gguf ro", "batch m.gguf in.csv -o ou"])
def test_file_names_are_left_to_the_shell(shell, ask_for_files, start):
    assert complete(shell, f"slotwise {start}") == ask_for_files


def test_the_unit_outwaits_a_drain():
    page = (Path(__file__).parents[2] / "docs/install.md").read_text()
    unit = dict(re.findall(r"^(\w+)=(.*)$", page, re.MULTILINE))
    assert unit["KillMode"] == "mixed"
    assert int(unit["TimeoutStopSec"]) > ServingFlags().drain_timeout_s


def test_zsh_completes_at_the_first_tab(tmp_path):
    """zsh cannot complete without a terminal, so `_files` is a stand-in that says it was called."""
    if not shutil.which("zsh"):
        pytest.skip("zsh is not installed")
    env = {"HOME": str(tmp_path), "_TYPER_COMPLETE_TEST_DISABLE_SHELL_DETECTION": "1"}
    assert slotwise("--install-completion", "zsh", env=env).returncode == 0
    first_tab = f"""
        compdef() {{ }}; compset() {{ }}; _files() {{ echo files }}
        slotwise() {{ {shlex.quote(sys.executable)} -m slotwise }}
        fpath+=({shlex.quote(str(tmp_path / ".zfunc"))}); autoload -Uz _slotwise
        words=(slotwise batch mo) CURRENT=3; _slotwise
    """
    assert subprocess.check_output(["zsh", "-fc", first_tab]) == b"files\n"
