"""The real runner, short of memory. `use` makes a supervisor start it.

A decode of at least `tokens` tokens runs out while the micro-batch is over `batch_tokens` or the
pool over `cells`. It then returns -2, or with `gpu` aborts as CUDA does, on a GPU that is the CPU.
"""

import json
import os
import resource
import runpy
import sys


def use(monkeypatch, tokens=1, batch_tokens=512, cells=1 << 30, gpu=False):
    monkeypatch.setattr("slotwise.supervisor.process.RUNNER_COMMAND", [sys.executable, __file__])
    monkeypatch.setenv("SLOTWISE_HUNGER", json.dumps([tokens, batch_tokens, cells, gpu]))


def pretend_gpus(assign, *free_bytes):
    """libllama is given the CPU under each name, so all that places layers runs for real."""
    from slotwise.llama import devices, weights
    from slotwise.placement.machine import Gpu

    gpus = [Gpu(f"CUDA{index}", size, 1 << 30) for index, size in enumerate(free_bytes)]
    assign(devices, "ggml_gpus", lambda: gpus)
    assign(weights, "device_named", lambda _: devices.device_named("CPU"))


def plant(tokens, batch_tokens, cells, gpu):
    import llama_cpp

    from slotwise.llama import log

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if gpu:
        pretend_gpus(setattr, 1 << 30)
    decode = llama_cpp.llama_decode

    def hungry_decode(context, batch):
        wide = llama_cpp.llama_n_ubatch(context) > batch_tokens
        if batch.n_tokens < tokens or not (wide or llama_cpp.llama_n_ctx(context) > cells):
            return decode(context, batch)
        if gpu:
            log.record(4, b"CUDA error: out of memory\n", None)
            print("ggml-cuda.cu:119: CUDA error", file=sys.stderr, flush=True)
            os.abort()
        return -2

    llama_cpp.llama_decode = hungry_decode


if __name__ == "__main__":
    plant(*json.loads(os.environ["SLOTWISE_HUNGER"]))
    runpy.run_module("slotwise.engine", run_name="__main__")
