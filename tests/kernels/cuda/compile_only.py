"""python -m tests.kernels.cuda.compile_only CAPABILITY MODEL[:KV_TYPE]...

Compiles a model's kernels for a card that is not there, and prints the most shared memory that one
needs. It is a process of its own, as Triton either compiles or interprets. Products have their own.
"""

import math
import sys
from contextlib import closing
from pathlib import Path

import numpy as np

from slotwise.kernels.cuda.compiler import SHARED_BYTES, compile_all, variant_of
from slotwise.kernels.cuda.device import Array, Launch
from slotwise.kernels.cuda.executor import Executor, Sizes
from slotwise.llama.cuda.source import ModelSource
from slotwise.llama.weights import Placement, Weights
from slotwise.settings import Settings


class AbsentCard:
    def __init__(self, capability):
        self.capability, self.binaries = capability, {}

    def allocate(self, dtype, *shape):
        return Array(1 << 20, np.dtype(dtype), shape)

    def pinned(self, dtype, *shape):
        return np.zeros(math.prod(shape), dtype).reshape(shape)

    def write(self, target, source):
        pass

    def mark(self):
        return lambda: None

    def compile(self, launches):
        missing = set(map(variant_of, launches)) - set(self.binaries)
        self.binaries |= compile_all(self.capability, missing)

    def shared_bytes(self, launch):
        self.compile([launch])
        return self.binaries[variant_of(launch)].shared_bytes

    def fits(self, launch):
        return self.shared_bytes(launch) <= SHARED_BYTES[self.capability]


def launches_of(card, path, kv_type="f16"):
    with closing(Weights(Path(path), Placement(), dry=True)) as model:
        source = ModelSource(model, Settings(kv_type=kv_type))
        executor = Executor(card, source.program(), source, Sizes(512, 16, 512, 64, 64), False)
    launches = [each for each in executor.body(64) + executor.head(64) if isinstance(each, Launch)]
    card.compile(launches)
    return executor.resolve(launches)


if __name__ == "__main__":
    card = AbsentCard(int(sys.argv[1]))
    launches = [each for model in sys.argv[2:] for each in launches_of(card, *model.split(":"))]
    print(max(map(card.shared_bytes, launches)))
