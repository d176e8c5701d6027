"""What a program takes of a card, for a pool of a given size."""

from typing import NamedTuple

from msgspec.structs import replace

from slotwise.kernels.cuda.device import Device
from slotwise.kernels.cuda.executor import Sizes, compute_bytes, pool_bytes, weights_bytes
from slotwise.kernels.cuda.program import Program
from slotwise.kernels.cuda.sampling import sampler_bytes
from slotwise.kernels.graph import Unsupported
from slotwise.llama.cuda.planning import INTERPRETER
from slotwise.llama.cuda.source import ModelSource
from slotwise.llama.embedder import MAX_INPUTS, Embedder
from slotwise.llama.weights import Weights
from slotwise.placement.machine import HOST, Machine
from slotwise.placement.plan import KernelPlan, MemoryPlan, plan_warnings
from slotwise.placement.sizing import ContextSizes
from slotwise.placement.whole import Choice, Needs, choose
from slotwise.settings import RunnerSettings
from slotwise_protocol.messages import DeviceMemory

_LEAST_CAPABILITY = 80
# The check takes three slots, and a model has at least one of its own.
_RECURRENT_INPUTS = 2


class Footprint(NamedTuple):
    """Embeddings have cells and slots of their own, after those that the scheduler hands out."""

    program: Program
    model: Weights
    ctx: int | None

    @property
    def embedding_slots(self) -> int:
        return _RECURRENT_INPUTS if self.program.buffers("slot") else MAX_INPUTS

    def sizes(self, choice: Choice | MemoryPlan) -> Sizes:
        slots, tokens = choice.slots + choice.spare_slots, choice.batch_tokens
        pool = ContextSizes(choice.cells, slots, tokens, 1)
        embedder = Embedder(self.model, pool, self.ctx)
        return Sizes(
            cells=choice.cells + embedder.sizes.cells,
            slots=slots + self.embedding_slots,
            window=max(choice.window, embedder.limits.window),
            tokens=tokens,
            outputs=pool.outputs,
        )

    def pool_bytes(self, choice: Choice) -> int:
        return pool_bytes(self.program, *self.sizes(choice)[:2])

    def compute_bytes(self, choice: Choice) -> int:
        sizes = self.sizes(choice)
        return compute_bytes(self.program, sizes) + sampler_bytes(
            sizes.outputs, self.model.vocabulary
        )


def open_device(name: str) -> Device:
    if name == INTERPRETER:
        from slotwise.kernels.cuda.interpreter import Interpreter

        return Interpreter()
    from slotwise.kernels.cuda.driver import Gpu

    return Gpu(int(name.removeprefix("CUDA")))


def plan_whole(
    model: Weights, settings: RunnerSettings, machine: Machine, warnings: list[str]
) -> MemoryPlan:
    program = ModelSource(model, settings).program()
    footprint, weights = Footprint(program, model, settings.ctx), weights_bytes(program, False)
    needs = Needs(
        weights,
        weights_bytes(program, half_copy=True) - weights,
        pool_bytes(program, cells=1, slots=0),
        bool(program.buffers("slot")),
        model.trained_window,
        lambda choice: footprint.pool_bytes(choice) + footprint.compute_bytes(choice),
    )
    gpus = machine.largest_first
    gpus = [gpu for gpu in gpus if not 0 < open_device(gpu.name).capability < _LEAST_CAPABILITY]
    if not gpus:
        raise Unsupported("they need a card of the Ampere generation or later")
    fitting = ((gpu, choice) for gpu in gpus if (choice := choose(needs, gpu, settings)))
    if not (found := next(fitting, None)):
        raise Unsupported("the model does not fit on one card")
    gpu, choice = found
    sizes = footprint.sizes(choice)
    used = weights_bytes(program, choice.half_copy), footprint.pool_bytes(choice)
    card = gpu.name, gpu.description, gpu.free_bytes, model.layers + 1
    plan = MemoryPlan(
        cells=choice.cells,
        window=choice.window,
        slots=choice.slots,
        spare_slots=choice.spare_slots,
        batch_tokens=choice.batch_tokens,
        threads=machine.threads,
        devices=[
            DeviceMemory(*card, *used, footprint.compute_bytes(choice)),
            # The host's copy of the table of cells.
            DeviceMemory(HOST, "", machine.host_bytes, 0, 0, 0, 4 * sizes.slots * sizes.window),
        ],
        cpu_experts=[],
        repack=False,
        kernels=KernelPlan("CUDA", whole=True, half_copy=choice.half_copy),
        shrunk=["its share of the card by half" for each in settings.setbacks if each.on_gpu],
        warnings=[],
    )
    return replace(plan, warnings=[*warnings, *plan_warnings(plan, machine, settings)])
