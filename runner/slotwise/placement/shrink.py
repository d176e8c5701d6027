"""What to give up after running out of memory: micro-batch, dear slots, GPU layers, then pool.

Nothing that a flag has set is given up, and the memory that a step frees stays free.
"""

from slotwise.placement.search import USEFUL_DEAR_SLOTS, Allocation, PlanSearch
from slotwise.placement.sizing import BATCH_SIZES, CELL_BLOCK, round_up

# A smaller allocation, and what it gives up, in words for the user.
_Shrunk = tuple[Allocation, str]


def shrink(search: PlanSearch, first: Allocation, last: Allocation, on_gpu: bool) -> _Shrunk | None:
    """The next smaller after `last`, if there is one. `first` is the one that the search chose."""
    # Layers that leave a GPU would only make the host's shortage worse.
    step = (
        _smaller_batch(search, last)
        or (on_gpu and (_fewer_slots(search, last) or _fewer_layers(search, first, last)))
        or _smaller_pool(search, last)
        or _without_repack(last)
    )
    if step is None:
        return None
    (layout, sizes, split), given_up = step
    return Allocation(layout, sizes, search.budget.split(layout, sizes, list(split))), given_up


def _smaller_batch(search: PlanSearch, last: Allocation) -> _Shrunk | None:
    sizes = last.sizes
    for tokens in BATCH_SIZES:
        if search.least_slots <= tokens < sizes.batch_tokens:
            smaller = sizes._replace(batch_tokens=tokens, slots=min(sizes.slots, tokens))
            given_up = f"the micro-batch from {sizes.batch_tokens} to {tokens} tokens"
            return last._replace(sizes=smaller), given_up
    return None


def _fewer_slots(search: PlanSearch, last: Allocation) -> _Shrunk | None:
    slots = last.sizes.slots
    fewer = max(USEFUL_DEAR_SLOTS + search.budget.shape.spare_slots, slots // 2)
    if fewer >= slots or not last.layout.gpu_layers or not search.slots_are_dear:
        return None
    smaller = last._replace(sizes=last.sizes._replace(slots=fewer))
    return smaller, f"the slots from {slots} to {fewer}"


def _fewer_layers(search: PlanSearch, first: Allocation, last: Allocation) -> _Shrunk | None:
    def gpu_bytes(allocation: Allocation) -> int:
        return sum(search.budget.gpu_costs(allocation.layout, allocation.sizes))

    # The total cut starts at an eighth and doubles, so that four steps clear the GPUs.
    whole = gpu_bytes(last._replace(layout=first.layout))
    cut = max(whole // 8, 2 * (whole - gpu_bytes(last)))
    layouts = [layout for layout in search.layouts() if not layout.repack]
    smaller = [last._replace(layout=layout) for layout in layouts]
    smaller = [each for each in smaller if gpu_bytes(each) < gpu_bytes(last)]
    if not smaller:
        return None
    chosen = next((each for each in smaller if gpu_bytes(each) <= whole - cut), smaller[-1])
    before, after = last.layout.gpu_layers, chosen.layout.gpu_layers
    if before == after:
        return chosen, f"the experts on GPUs to those from layer {chosen.layout.first_gpu_experts}"
    return chosen, f"the GPU layers from {before} to {after}"


def _smaller_pool(search: PlanSearch, last: Allocation) -> _Shrunk | None:
    cells, slots = last.sizes.cells, last.sizes.slots
    sizes = last.sizes._replace(
        cells=max(search.least_cells, round_up(cells // 2, CELL_BLOCK)),
        slots=max(search.least_slots, slots // 2) if search.recurrent else slots,
    )
    if sizes == last.sizes:
        return None
    given_up = f"the pool from {cells:,} to {sizes.cells:,} cells"
    if sizes.slots < slots:
        given_up += f" and from {slots} to {sizes.slots} slots"
    return last._replace(sizes=sizes), given_up


def _without_repack(last: Allocation) -> _Shrunk | None:
    if not last.layout.repack:
        return None
    chosen = last._replace(layout=last.layout._replace(repack=False))
    return chosen, "the copy of the weights for the CPU's fast kernels"
