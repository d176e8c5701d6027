"""How slotwise's own supervisor starts a runner: with a path, and settings as JSON."""

import ctypes
import signal
import sys
from pathlib import Path

import msgspec

from slotwise.engine.main import LoadBackend, load_backend, main
from slotwise.settings import RunnerSettings

_PR_SET_PDEATHSIG = 1


def run(load: LoadBackend = load_backend) -> None:
    if sys.platform == "linux":
        # A frozen runner would never notice the end of its input.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    main(Path(sys.argv[1]), msgspec.json.decode(sys.argv[2], type=RunnerSettings), load)


if __name__ == "__main__":
    run()
