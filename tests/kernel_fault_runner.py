"""The real runner, as if it had kernels that fail: in their check at load, or in a later step.

With them it has 8 slots and 2,048 cells. On ggml's it has 2 and 512.
"""

import itertools
import os
import sys

from msgspec.structs import replace

from slotwise.engine.__main__ import load_backend, run
from slotwise_protocol.errors import ErrorCode, SlotwiseError

FAULT = SlotwiseError(ErrorCode.KERNEL_FAULT, "the planted kernels gave other bits")


def use(monkeypatch, sound_steps):
    """With none, they fail at load."""
    monkeypatch.setattr("slotwise.supervisor.process.RUNNER_COMMAND", [sys.executable, __file__])
    monkeypatch.setenv("SOUND_STEPS", str(sound_steps))


def load(path, settings):
    if settings.kernels == "ggml":
        return load_backend(path, replace(settings, slots=2, kv_tokens=512))
    if not (sound_steps := int(os.environ["SOUND_STEPS"])):
        raise FAULT
    backend = load_backend(path, replace(settings, kernels="ggml", slots=8, kv_tokens=2048))
    execute, steps = backend.context.execute, itertools.count()

    def failing(*arguments):
        if next(steps) == sound_steps:
            raise FAULT
        return execute(*arguments)

    backend.context.execute = failing
    return backend


if __name__ == "__main__":
    run(load)
