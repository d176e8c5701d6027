"""Runs a whole model on one NVIDIA GPU, with Triton kernels. See docs/gpu.md."""

import os

# Runs the kernels on the CPU, very slowly, for tests. Triton must hear of it before it is imported.
INTERPRET = "SLOTWISE_INTERPRET"
if os.environ.get(INTERPRET):
    os.environ["TRITON_INTERPRET"] = "1"
