"""The real runner with faults in its native calls. `use` makes a supervisor start it.

POISON in a prompt aborts a decode, TAR makes it hang, and BAD_TEXT aborts the tokenizer.
SLOW_POISON aborts every step of its request but the prefill, and PANIC raises as Rust does.
SLOTWISE_FAULT names one more fault:
- crash-at=POSITION, crash-after-shifts=COUNT: one abort, when a sequence gets that far
- no-cells: every fifth decode returns 1
- no-reload: every load but the first aborts
- gate=PATH: a load waits until that file exists
- long-hangs: a hang has at once lasted an hour, so that no short stall timeout is needed
- gather=COUNT: the first step waits for that many requests
"""

import itertools
import os
import runpy
import sys
import time
from pathlib import Path

POISON, TAR, BAD_TEXT, SLOW_POISON, PANIC = "\x01\x02\x03\x04\x05"


def use(monkeypatch, folder, fault=""):
    monkeypatch.setattr("slotwise.supervisor.process.RUNNER_COMMAND", [sys.executable, __file__])
    monkeypatch.setenv("SLOTWISE_FAULT", fault)
    monkeypatch.setenv("SLOTWISE_FAULT_MARK", str(folder / "happened"))


def first_time():
    mark = Path(os.environ["SLOTWISE_FAULT_MARK"])
    happened = mark.exists()
    mark.touch()
    return not happened


def crash():
    print("GGML_ASSERT(planted) failed", file=sys.stderr, flush=True)
    os.abort()


def plant():
    import resource

    from slotwise.engine.core.step import DecodeError
    from slotwise.engine.generator import Generator
    from slotwise.engine.stopwatch import Stopwatch
    from slotwise.llama.context import Context
    from slotwise.llama.tokenizer import Tokenizer

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    fault, _, count = os.environ["SLOTWISE_FAULT"].partition("=")
    if fault == "no-reload" and not first_time():
        crash()
    while fault == "gate" and not Path(count).exists():
        time.sleep(0.02)
    announce, decode, encode = Generator._announce, Context._decode, Tokenizer.encode
    step, calls = Generator.step, itertools.count()

    def gathering_step(self):
        if len(self) < int(count):
            time.sleep(0.001)
        else:
            Generator.step = step

    def faulty_announce(self, plan):
        announce(self, plan)
        for sequence, run in zip(plan.sequences, plan.runs, strict=True):
            reached = {"crash-at": run.end - 1, "crash-after-shifts": sequence.shifts}
            if fault in reached and reached[fault] >= int(count) and first_time():
                crash()
            prompt = sequence.request.prompt[run.position : run.end]
            if ord(POISON) in prompt:
                crash()
            if ord(SLOW_POISON) in sequence.request.prompt and sequence.output and not prompt:
                crash()
            if ord(PANIC) in prompt:
                raise BaseException("panicked")
            if ord(TAR) in prompt:
                if fault == "long-hangs":
                    Stopwatch.elapsed_s = 3600.0
                time.sleep(3600)

    def faulty_decode(self, runs):
        if fault == "no-cells" and next(calls) % 5 == 4:
            raise DecodeError("llama_decode returned 1", damaged=False)
        decode(self, runs)

    def faulty_encode(self, text, *args, **kwargs):
        if BAD_TEXT in text:
            crash()
        return encode(self, text, *args, **kwargs)

    if fault == "gather":
        Generator.step = gathering_step
    Generator._announce = faulty_announce
    Context._decode, Tokenizer.encode = faulty_decode, faulty_encode


if __name__ == "__main__":
    plant()
    runpy.run_module("slotwise.engine", run_name="__main__")
