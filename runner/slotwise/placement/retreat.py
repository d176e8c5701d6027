"""What to give up after a death for want of memory: micro-batch, then GPU layers, then pool.

Nothing that a flag has set is given up, and what one step frees goes to nothing else.
"""

from slotwise.placement.search import Candidate, PlanSearch
from slotwise.placement.sizing import BATCH_SIZES, CELL_BLOCK, round_up

Step = tuple[Candidate, str]


def retreat(search: PlanSearch, first: Candidate, last: Candidate, on_gpu: bool) -> Step | None:
    """The next choice after `last` and what it gives up, if there is one."""
    # Layers that leave a GPU would only make the host's shortage worse.
    step = (
        _narrower(search, last)
        or (_fewer_layers(search, first, last) if on_gpu else None)
        or _smaller_pool(search, last)
        or _mapped(last)
    )
    if step is None:
        return None
    (layout, sizes, split), words = step
    return Candidate(layout, sizes, search.budget.split(layout, sizes, list(split))), words


def _narrower(search: PlanSearch, last: Candidate) -> Step | None:
    sizes = last.sizes
    for tokens in BATCH_SIZES:
        if search.least_slots <= tokens < sizes.batch_tokens:
            smaller = sizes._replace(batch_tokens=tokens, slots=min(sizes.slots, tokens))
            words = f"the micro-batch from {sizes.batch_tokens} to {tokens} tokens"
            return last._replace(sizes=smaller), words
    return None


def _fewer_layers(search: PlanSearch, first: Candidate, last: Candidate) -> Step | None:
    def gpu_bytes(choice: Candidate) -> int:
        return sum(search.budget.gpu_costs(choice.layout, choice.sizes))

    # An eighth at first and then as much again as so far, so that four steps clear the GPUs.
    whole = gpu_bytes(last._replace(layout=first.layout))
    cut = max(whole // 8, 2 * (whole - gpu_bytes(last)))
    layouts = [layout for layout in search.layouts() if not layout.repack]
    smaller = [last._replace(layout=layout) for layout in layouts]
    smaller = [choice for choice in smaller if gpu_bytes(choice) < gpu_bytes(last)]
    if not smaller:
        return None
    choice = next((each for each in smaller if gpu_bytes(each) <= whole - cut), smaller[-1])
    before, after = last.layout.gpu_layers, choice.layout.gpu_layers
    if before == after:
        return choice, f"the experts on GPUs to those from layer {choice.layout.first_gpu_experts}"
    return choice, f"the GPU layers from {before} to {after}"


def _smaller_pool(search: PlanSearch, last: Candidate) -> Step | None:
    cells, slots = last.sizes.cells, last.sizes.slots
    sizes = last.sizes._replace(
        cells=max(search.least_cells, round_up(cells // 2, CELL_BLOCK)),
        slots=max(search.least_slots, slots // 2) if search.recurrent else slots,
    )
    if sizes == last.sizes:
        return None
    words = f"the pool from {cells:,} to {sizes.cells:,} cells"
    if sizes.slots < slots:
        words += f" and from {slots} to {sizes.slots} slots"
    return last._replace(sizes=sizes), words


def _mapped(last: Candidate) -> Step | None:
    if not last.layout.repack:
        return None
    choice = last._replace(layout=last.layout._replace(repack=False))
    return choice, "the copy of the weights for the CPU's fast kernels"
