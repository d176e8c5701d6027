"""All that the core knows about the model and the machine."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Costs:
    """Estimates for shaping batches. The unit is the cost of one more token in a batch."""

    # A forward pass before its first token: reading the weights once.
    forward_pass: float
    # One token attending to one cell.
    attention: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    cells: int
    slots: int
    batch_tokens: int
    costs: Costs
    # Whether a slot can be forked and rewound at any position. If not, nothing is shared.
    forks_anywhere: bool = True
    # Cache is evicted while more cells than these are in use.
    cache_cells: int = 1 << 31

    # The queue holds running sequences too, so preemption and replay can never overflow it.
    queue_sequences: int = 8192
    queue_tokens: int = 1 << 27
    # One level of priority is worth this many arrivals, which bounds how often one is passed.
    aging_arrivals: int = 8192
    # A shorter common prefix is cheaper to compute twice than to wait for.
    shared_tokens: int = 16
    # The least room to grow that admission leaves a sequence, so that none thrashes.
    headroom_tokens: int = 16

    def __post_init__(self) -> None:
        assert self.slots <= self.batch_tokens, "a decode step carries a token for every slot"
