import subprocess
import sys
from pathlib import Path


def test_every_route_is_timed_over_the_paced_runner():
    command = [sys.executable, "-m", "loadtest.micro.supervisor"]
    flags = ["--clients=4", "--tokens=5", "--step-ms=1"]
    table = subprocess.check_output([*command, *flags], cwd=Path(__file__).parents[2], text=True)
    routes = [line.split(" | ")[0].strip("| ") for line in table.splitlines()[2:]]
    assert routes == ["Chat", "Chat, streamed", "Completion, streamed", "`slotwise batch`"]
