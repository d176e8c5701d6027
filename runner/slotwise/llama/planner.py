"""A process that prints a model's memory plan, or the reason that it has none, as JSON."""

import os
import sys
from pathlib import Path

import msgspec

from slotwise.settings import RunnerSettings
from slotwise_protocol.errors import SlotwiseError


def main(path: str, settings: str, *gpu_sizes: str) -> None:
    # Otherwise an abort waits for a debugger.
    os.environ["GGML_NO_BACKTRACE"] = "1"
    # Native code prints, so it is loaded only once the answer has left descriptor 1.
    with os.fdopen(os.dup(1), "wb") as output:
        os.dup2(2, 1)
        from slotwise.llama.planning import plan_model

        flags = msgspec.json.decode(settings, type=RunnerSettings)
        try:
            answer = plan_model(Path(path), flags, [int(size) for size in gpu_sizes]), None
            output.write(msgspec.json.encode(answer))
        except SlotwiseError as error:
            output.write(msgspec.json.encode((None, error.problem)))


if __name__ == "__main__":
    main(*sys.argv[1:])
