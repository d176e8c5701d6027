"""Plans a model for the GPU kernels, or says why they cannot run it."""

import os
from contextlib import closing
from importlib.util import find_spec

from slotwise.kernels.cuda import INTERPRET
from slotwise.kernels.graph import Unsupported
from slotwise.llama.weights import Placement, Weights
from slotwise.models.header import Header
from slotwise.placement.machine import Gpu, Machine
from slotwise.placement.plan import MemoryPlan
from slotwise.settings import RunnerSettings
from slotwise_protocol.errors import SlotwiseError

INTERPRETER = "Interpreter"
_MISSING = (
    "slotwise[cuda] is not installed, so batches on this GPU are several times slower. "
    "To add what it lacks: pip install triton cuda-bindings"
)


def plan_cuda(
    header: Header, settings: RunnerSettings, machine: Machine, warnings: list[str]
) -> MemoryPlan:
    """It may add to `warnings`. Triton takes time to import, so the quick refusals come first."""
    gpus = tuple(gpu for gpu in machine.gpus if gpu.name.startswith("CUDA") and not gpu.unified)
    if os.environ.get(INTERPRET):
        gpus = (Gpu(INTERPRETER, machine.host_bytes, machine.host_bytes),)
    if not gpus or settings.kernels == "ggml":
        raise Unsupported("they need an NVIDIA card in this machine, or the CPU alone")
    if len(settings.tensor_split) > 1:
        raise Unsupported("--tensor-split shares the model among cards")
    if not (find_spec("triton") and find_spec("cuda") and find_spec("cuda.bindings")):
        warnings.append(_MISSING)
        raise Unsupported("they are not installed")
    if any(not setback.on_gpu for setback in settings.setbacks):
        raise Unsupported("main memory ran out under them")
    with closing(Weights(header.paths[0], Placement(), dry=True)) as model:
        if settings.gpu_layers is not None and 0 <= settings.gpu_layers <= model.layers:
            raise Unsupported("--gpu-layers leaves a part of the model on the CPU")
        try:
            from slotwise.llama.cuda.sizing import plan_whole

            return plan_whole(model, settings, machine._replace(gpus=gpus), warnings)
        except (Unsupported, SlotwiseError):
            raise
        # Whether it is their libraries' or their own, the model still runs on ggml.
        except Exception as fault:
            warnings.append(f"slotwise's GPU kernels failed, so batches are slower: {fault!r}")
            raise Unsupported("they failed") from fault
