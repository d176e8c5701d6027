"""Measures a model on a pool of the smallest size, then makes the real one."""

import time
from array import array
from dataclasses import dataclass

from slotwise.core.limits import Costs, Limits
from slotwise.core.sequence import Request, Sequence
from slotwise.core.step import DecodeError, Plan, Run
from slotwise.llama.context import Context
from slotwise.llama.devices import free_gpu_bytes
from slotwise.llama.model import Model
from slotwise.placement import host
from slotwise.placement.sizing import CELL_BLOCK, Footprint, Sizes, choose_sizes
from slotwise.settings import Settings
from slotwise_protocol.errors import ErrorCode, SlotwiseError

# What reading the weights once costs, in tokens.
_CPU_PASS, _GPU_PASS = 10.0, 100.0
# Attention runs in floats, and the weights' products mostly in faster integers.
_ATTENTION_SLOWDOWN = 4
# Without per-sequence attention, every step attends over the idle cache too.
_DENSE_CACHE_CELLS = 4096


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
        # Some memory that calls itself attention still refuses to rewind.
        rewinds = model.plain_attention and probe.trim(0, 1)
    finally:
        probe.close()
    footprint = Footprint(probe.cells_bytes // CELL_BLOCK, probe.state_bytes)
    on_gpu = model.gpu_layers > 0
    spare_bytes = host.free_memory_bytes() - model.mapped_bytes
    gpu_share = min(1.0, model.gpu_layers / model.layers)
    sizes = choose_sizes(settings, footprint, threads, spare_bytes, free_gpu_bytes(), gpu_share)
    attention = _ATTENTION_SLOWDOWN * 2 * model.layers * model.width / model.parameters
    context = Context(model, sizes, settings.kv_type)
    limits = Limits(
        cells=sizes.cells,
        slots=sizes.slots,
        batch_tokens=sizes.batch_tokens,
        costs=Costs(_GPU_PASS if on_gpu else _CPU_PASS, attention),
        forks_anywhere=rewinds,
        cache_cells=sizes.cells if context.attends_per_sequence else _DENSE_CACHE_CELLS,
        queue_sequences=settings.max_queue,
    )
    window = min(settings.ctx or model.trained_window or sizes.cells, sizes.cells)
    deepest = 1 + window * attention / limits.costs.forward_pass
    return Loaded(context, limits, window, token_s * sizes.batch_tokens * deepest)


def _decode_one(context: Context, position: int) -> float:
    tokens = array("i", [0])
    sequence = Sequence(Request(id=0, prompt=tokens, window=CELL_BLOCK))
    began = time.perf_counter()
    try:
        context.execute(Plan((), (Run(sequence, 0, position, tokens, samples=True),)))
    except DecodeError as error:
        raise SlotwiseError(ErrorCode.LOAD_FAILED, f"the model does not run: {error}") from None
    return time.perf_counter() - began
