"""Runs a module of the runner on the pretended GPUs that CUDA_VISIBLE_DEVICES names.

A card's name ends with its free MiB.
"""

import os
import runpy
import sys

if __name__ == "__main__":
    from hungry_runner import pretend_gpus

    names = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    pretend_gpus(setattr, *(int(name.rpartition("-")[2]) << 20 for name in names))
    runpy.run_module(sys.argv.pop(1), run_name="__main__")
