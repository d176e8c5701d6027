"""Runs the worst batches in a full pool, so that a GPU that would run out does so before Ready.

Attention's temporaries grow with the cells in use, not with positions, so the pool must really
be full. It is filled with copies of one token's cell, which costs no forward passes.
"""

from array import array

from slotwise.engine.core.step import Fork, Run, Trim
from slotwise.llama.context import Context

_DEEP, _OTHER = 0, 1
# Larger copies take fewer calls, and as much of the host's memory.
_COPY_BYTES = 64 << 20


def prove(context: Context, all_on_gpu: bool) -> None:
    """Leaves the pool empty."""
    cells, slots, batch_tokens, _ = context.sizes
    # The deep sequence keeps the token of the first batch.
    depth = _fill(context, cells - batch_tokens - 1) if context.cells_bytes else 0
    # In a decode step, every slot's part of the mask is as wide as the deepest one's.
    others = [_run(slot, 0, 1) for slot in range(1, slots)]
    context.execute((), [_run(_DEEP, depth, 1), *others])
    if cells == batch_tokens:
        context.clear()
        depth = -1
    # Unequal runs all attend over all their cells. On a CPU the fresh sequence has the long run,
    # which gives the same shapes and is masked nearly throughout.
    deep_tokens = batch_tokens - 1 if all_on_gpu else 1
    runs = [_run(_DEEP, depth + 1, deep_tokens), _run(_OTHER, 0, batch_tokens - deep_tokens)]
    context.execute([Trim(run.slot, 0) for run in others], runs)
    # Should this nonsense have overflowed, no mask would hide it from later sequences.
    context.clear(wipe=True)


def _fill(context: Context, cells: int) -> int:
    """Gives the deep sequence this many cells, all at position 0. Returns the next position."""
    if cells <= 0:
        return 0
    context.execute((), [_run(_DEEP, 0, 1)])
    copies, held = {1: context.save(_DEEP)}, 1
    while held < cells:
        if 2 * max(copies) == held and len(copies[max(copies)]) - len(copies[1]) < _COPY_BYTES // 2:
            copies[held] = context.save(_DEEP)
        count = max(count for count in copies if held + count <= cells)
        if not context.restore(_OTHER, copies[count]):
            break
        context.execute([Fork(_OTHER, _DEEP, 1), Trim(_OTHER, 0)], ())
        held += count
    return 1


def _run(slot: int, position: int, tokens: int) -> Run:
    return Run(slot, position, array("i", [0] * tokens), outputs=1)
