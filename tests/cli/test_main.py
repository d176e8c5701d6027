import subprocess
import sys

SWALLOWS_SIGTERM = """
import contextlib, signal, threading
from slotwise.cli import main

def command(prog_name):
    with contextlib.suppress(SystemExit):
        signal.raise_signal(signal.SIGTERM)
    threading.Event().wait()

main.app, main._CLEAN_UP_S = command, 1
main.main()
"""


def test_sigterm_ends_a_command_that_swallows_its_exception():
    ended = subprocess.run([sys.executable, "-c", SWALLOWS_SIGTERM], timeout=60, check=False)
    assert ended.returncode == 143
