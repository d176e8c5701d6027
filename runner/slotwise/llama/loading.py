"""Measures a model on a pool of the smallest size, then makes the real one."""

import time
from array import array
from dataclasses import dataclass

from slotwise.core.limits import Costs, Forks, Limits
from slotwise.core.step import DecodeError, Run
from slotwise.llama.context import Context
from slotwise.llama.devices import free_gpu_bytes
from slotwise.llama.model import Model
from slotwise.placement import host
from slotwise.placement.sizing import CELL_BLOCK, MAX_SLOTS, Footprint, Sizes, choose_sizes
from slotwise.settings import Settings
from slotwise_protocol.errors import ErrorCode, SlotwiseError

# What reading the weights once costs, in tokens.
_CPU_PASS, _GPU_PASS = 10.0, 100.0
# Attention runs in floats, and the weights' products mostly in faster integers.
_ATTENTION_SLOWDOWN = 4
# Without per-sequence attention, every step attends over the idle cache too.
_DENSE_CACHE_CELLS = 4096
_CHECKPOINT_SLOTS = 4


@dataclass(frozen=True, slots=True)
class Loaded:
    context: Context
    limits: Limits
    window: int
    # A bound from above: a full batch, deep in the window, at the price of one token a pass.
    slowest_step_s: float


def load(model: Model, settings: Settings) -> Loaded:
    threads = settings.threads or host.usable_cores()
    probe = Context(model, Sizes(CELL_BLOCK, 1, CELL_BLOCK, threads), settings.kv_type)
    try:
        # The first pass also pages the weights in, so only the second is timed.
        _decode_one(probe, position=0)
        token_s = _decode_one(probe, position=1)
        rewinds = probe.trim(0, 1)
    finally:
        probe.close()
    footprint = Footprint(probe.cells_bytes // CELL_BLOCK, probe.state_bytes)
    on_gpu = model.gpu_layers > 0
    spare_bytes = host.free_memory_bytes() - model.mapped_bytes
    gpu_share = min(1.0, model.gpu_layers / model.layers)
    sizes = choose_sizes(settings, footprint, threads, spare_bytes, free_gpu_bytes(), gpu_share)
    attention = _ATTENTION_SLOWDOWN * 2 * model.layers * model.width / model.parameters
    forks: Forks = "at its end"
    spare_slots = min(_CHECKPOINT_SLOTS, MAX_SLOTS - sizes.slots)
    if model.plain_attention:
        # Memory that calls itself attention and yet refuses to rewind is of no kind that we know.
        forks, spare_slots = "anywhere" if rewinds else "never", 0
    elif sizes.slots == MAX_SLOTS and not settings.slots:
        sizes, spare_slots = sizes._replace(slots=MAX_SLOTS - _CHECKPOINT_SLOTS), _CHECKPOINT_SLOTS
    sizes = sizes._replace(slots=sizes.slots + spare_slots)
    context = Context(model, sizes, settings.kv_type)
    limits = Limits(
        cells=sizes.cells,
        slots=sizes.slots,
        batch_tokens=sizes.batch_tokens,
        costs=Costs(_GPU_PASS if on_gpu else _CPU_PASS, attention),
        batch_outputs=context.batch_outputs,
        forks=forks,
        spare_slots=spare_slots,
        cache_cells=sizes.cells if context.attends_per_sequence else _DENSE_CACHE_CELLS,
        queue_sequences=settings.max_queue,
    )
    window = min(settings.ctx or model.trained_window or sizes.cells, sizes.cells)
    deepest = 1 + window * attention / limits.costs.forward_pass
    return Loaded(context, limits, window, token_s * sizes.batch_tokens * deepest)


def _decode_one(context: Context, position: int) -> float:
    began = time.perf_counter()
    try:
        context.execute((), [Run(0, position, array("i", [0]), outputs=1)])
    except DecodeError as error:
        raise SlotwiseError(ErrorCode.LOAD_FAILED, f"the model does not run: {error}") from None
    return time.perf_counter() - began
