"""Makes the memory plan for a file: finds the machine, the shape and the compute buffers."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import llama_cpp
from msgspec.structs import replace

from slotwise.llama.context import GGML_TYPES
from slotwise.llama.devices import find_machine
from slotwise.llama.dry_run import DryRun, survey
from slotwise.llama.embedder import Embedder
from slotwise.llama.kernels.checks import choose_kernels
from slotwise.llama.weights import Placement, amx_is_broken
from slotwise.models.header import Header, check_model
from slotwise.placement.machine import HOST, Gpu, Machine
from slotwise.placement.plan import KernelPlan, MemoryPlan, make_plan
from slotwise.placement.sizing import Compute, ContextSizes, ModelShape
from slotwise.settings import RunnerSettings, Settings

_ROUNDS = 3


def plan_model(path: Path, settings: Settings, imagined: Sequence[int] = ()) -> MemoryPlan:
    """`imagined` are the sizes of GPUs to plan for in place of this machine's."""
    header = check_model(path)
    llama_cpp.llama_backend_init()
    settings = RunnerSettings.of(settings)
    machine, warnings = find_machine(replace(settings, gpu_layers=0) if imagined else settings)
    if imagined:
        gpus = tuple(Gpu(f"GPU{index}", size, size) for index, size in enumerate(imagined))
        machine = machine._replace(gpus=gpus)
    kernels = _kernels(header, settings, machine)
    packs = _packs_most(header, kernels)
    with closing(_Planner(path, machine, settings, bool(imagined), not packs)) as planner:
        plan = planner.plan(header, kernels)
    if kernels.formats and not plan.repack:
        why = "there is no room to pack the weights"
        kernels = replace(kernels, formats=[], left_out=[*kernels.left_out, why])
    ggml_repacks = plan.repack and not packs
    warnings += plan.warnings
    return replace(plan, kernels=kernels, ggml_repacks=ggml_repacks, warnings=warnings)


def _kernels(header: Header, settings: Settings, machine: Machine) -> KernelPlan:
    if settings.kernels == "ggml":
        return KernelPlan()
    if machine.gpus:
        # Our hook would make libllama wait after each GPU's part of the graph.
        return KernelPlan(left_out=["slotwise's are for models that run on the CPU alone"])
    cell_type = GGML_TYPES["f16" if settings.kv_type == "f32" else settings.kv_type]
    return choose_kernels(header, cell_type, ggml_repacks=not amx_is_broken())


def _packs_most(header: Header, kernels: KernelPlan) -> bool:
    """ggml repacks all that it can or nothing, so it may only where our kernels take the less."""
    ours = sum(tensor.size_bytes for tensor in header.tensors if tensor.type in kernels.formats)
    return 2 * ours > sum(tensor.size_bytes for tensor in header.tensors)


def placement_of(plan: MemoryPlan) -> Placement:
    split = tuple((gpu.name, gpu.layers) for gpu in plan.gpus)
    return Placement(split, tuple(plan.cpu_experts), plan.ggml_repacks)


class _Planner:
    def __init__(
        self, path: Path, machine: Machine, settings: Settings, imagined: bool, repack: bool
    ) -> None:
        """`repack` is whether ggml may copy weights into its own layouts."""
        self._path = path
        self._machine = machine
        self._settings = settings
        self._imagined = imagined
        self._runs: dict[Placement, DryRun] = {}
        self._on_cpu = self._dry_run(Placement(repack=repack))

    def plan(self, header: Header, kernels: KernelPlan) -> MemoryPlan:
        shape = survey(header, self._on_cpu, self._machine.threads)
        if kernels.formats:
            # Our copy is the size of what it replaces.
            shape = shape._replace(repack_bytes=shape.repack_bytes or 0)
        if self._on_cpu.generates_text:
            return self._checked(shape, self._settings)
        plan = self._checked(shape, replace(self._settings, kv_tokens=1, ctx=None, slots=1))
        window = Embedder(self._on_cpu, plan.sizes, self._settings.ctx).limits.window
        return replace(plan, cells=0, slots=0, spare_slots=0, window=window, batch_tokens=window)

    def close(self) -> None:
        for run in self._runs.values():
            run.close()

    def _checked(self, shape: ModelShape, settings: Settings) -> MemoryPlan:
        """Gives the plan a dry run of its own, and plans again if that takes too much of a GPU.

        A split model has buffers that a whole one lacks, such as for the weights that a wide
        batch brings over from the host.
        """
        missed_bytes = 0

        def measure(sizes: ContextSizes, on_gpu: bool) -> Compute:
            if not on_gpu:
                return Compute(self._on_cpu.compute_bytes(sizes)[HOST])
            if self._imagined:
                size_bytes = self._on_cpu.step_bytes(sizes)[HOST]
                return Compute(size_bytes, size_bytes)
            name = max(self._machine.gpus, key=lambda gpu: (gpu.free_bytes, gpu.bus_id)).name
            found = self._dry_run(Placement(((name, len(shape.layers)),))).compute_bytes(sizes)
            return Compute(found[HOST], found[name] + missed_bytes)

        headroom = {gpu.name: gpu.headroom_bytes for gpu in self._machine.gpus}
        for _ in range(_ROUNDS):
            plan = make_plan(shape, self._machine, settings, measure)
            if self._imagined or not plan.gpus:
                break
            found = self._dry_run(placement_of(plan)).compute_bytes(plan.sizes)
            missed_bytes += max(found[gpu.name] - gpu.compute_bytes for gpu in plan.gpus)
            devices = [replace(each, compute_bytes=found[each.name]) for each in plan.devices]
            plan = replace(plan, devices=devices)
            if all(gpu.used_bytes + headroom[gpu.name] <= gpu.free_bytes for gpu in plan.gpus):
                break
        return plan

    def _dry_run(self, placement: Placement) -> DryRun:
        if placement not in self._runs:
            self._runs[placement] = DryRun(self._path, placement, self._settings)
        return self._runs[placement]
