"""Sorts a batch's choices of experts by expert, so that a product reads each expert once."""

from typing import NamedTuple

import numpy as np
import triton.language as tl
from triton import next_power_of_2

from slotwise.kernels.cuda.device import Array, Launch, jit


class Routing(NamedTuple):
    """A choice is numbered `token * used + rank`."""

    used: int
    # How many choices each expert has. Its length is a power of two, and the rest are zeros.
    loads: Array
    # The choices of the first expert, then those of the second, and so on.
    choices: Array


def routing_bytes(experts: int, used: int, size: int) -> int:
    return 4 * (_padded(experts) + size * used)


def route(
    ids: Array, count: Array, experts: int, size: int, scratch: Array
) -> tuple[list[Launch], Routing]:
    """`ids` has the experts that each token uses. The routing lies in `scratch`."""
    used, padded = ids.shape[1], _padded(experts)
    numbers = scratch.view(np.int32, padded + size * used)
    routing = Routing(used, numbers[:padded], numbers[padded:])
    arguments = ids, count, routing.loads, routing.choices, used, 1024
    return [Launch(_sort_choices, (padded,), arguments)], routing


def _padded(experts: int) -> int:
    return max(4, int(next_power_of_2(experts)))


@jit
def _sort_choices(
    ids: tl.tensor,
    count: tl.tensor,
    loads: tl.tensor,
    choices: tl.tensor,
    used: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """One program: an expert. It counts the choices of those before it, and then lists its own."""
    expert, total = tl.program_id(0), tl.load(count) * used
    earlier = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, total, BLOCK):
        choice = first + tl.arange(0, BLOCK)
        earlier += (tl.load(ids + choice, choice < total, expert) < expert).to(tl.int32)
    start, load = tl.sum(earlier), total * 0
    for first in range(0, total, BLOCK):
        choice = first + tl.arange(0, BLOCK)
        own = (tl.load(ids + choice, choice < total, -1) == expert).to(tl.int32)
        tl.store(choices + start + load + tl.cumsum(own, 0) - 1, choice, own > 0)
        load += tl.sum(own)
    tl.store(loads + expert, load)
