"""Makes the pool that a model's plan describes, tries it, and tells the core its limits."""

import time
from array import array
from dataclasses import dataclass

from slotwise.engine.core.limits import Forks, Limits
from slotwise.engine.core.step import DecodeError, Run
from slotwise.llama.context import Context
from slotwise.llama.model import Model
from slotwise.llama.prices import first_costs
from slotwise.llama.proof import prove
from slotwise.settings import Settings
from slotwise_protocol.errors import ErrorCode, SlotwiseError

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
    plan, sizes = model.plan, model.plan.sizes
    context = Context(model, sizes, settings.kv_type)
    try:
        # The first pass also pages the weights in, so only the second is timed.
        _decode_one(context, position=0)
        token_s = _decode_one(context, position=1)
        rewinds = context.trim(0, 1)
        context.clear()
        if plan.gpus:
            prove(context, all_on_gpu=not plan.devices[-1].layers)
    except DecodeError as error:
        raise SlotwiseError(ErrorCode.LOAD_FAILED, f"the model does not run: {error}") from None
    forks: Forks = "at its end"
    if model.plain_attention:
        # Memory that calls itself attention and yet refuses to rewind is of no kind that we know.
        forks = "anywhere" if rewinds else "never"
    limits = Limits(
        cells=sizes.cells,
        slots=sizes.slots,
        batch_tokens=sizes.batch_tokens,
        costs=first_costs(model, settings.kv_type, token_s),
        batch_outputs=context.batch_outputs,
        forks=forks,
        spare_slots=plan.spare_slots,
        cache_cells=sizes.cells if context.attends_per_sequence else _DENSE_CACHE_CELLS,
        queue_sequences=settings.max_queue,
    )
    deepest_s = token_s + plan.window * limits.costs.prices.tile_pairs
    return Loaded(context, limits, plan.window, sizes.batch_tokens * deepest_s)


def _decode_one(context: Context, position: int) -> float:
    began = time.perf_counter()
    context.execute((), [Run(0, position, array("i", [0]), outputs=1)])
    return time.perf_counter() - began
