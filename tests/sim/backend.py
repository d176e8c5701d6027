"""A pool of cells without a model.

A cell's value hashes all the cells that its token attended to, and the next token comes from the
last value. So a sequence that sees one wrong cell goes on with other tokens.
"""

from dataclasses import dataclass

from slotwise.engine.core.step import DecodeError, Fork


@dataclass(eq=False)
class Cell:
    token: int
    value: int
    salt: str


def attend(values, token):
    return hash((*values, token))


def draw(value, choice, index):
    """One of two tokens, so that prefixes collide, and whether it ends the answer."""
    number = hash((value, choice, index)) >> 8
    return number % 2, number % 41 == 0


class Backend:
    def __init__(self, limits):
        self.limits = limits
        self.slots = [[] for _ in range(limits.slots)]

    def cells(self):
        return {cell for slot in self.slots for cell in slot}

    def apply(self, operations):
        """Recurrent state and a sliding window have only their end to offer."""
        anywhere = self.limits.forks == "anywhere"
        for operation in operations:
            if isinstance(operation, Fork):
                source, target, length = operation
                assert self.limits.forks != "never" and not self.slots[target]
                assert length <= len(self.slots[source])
                assert anywhere or length == len(self.slots[source]), "a fork short of the end"
                self.slots[target] = self.slots[source][:length]
            else:
                assert anywhere or operation.length == 0, "memory was rewound that cannot be"
                del self.slots[operation.slot][operation.length :]

    def execute(self, plan, fault=None):
        """Returns each sequence's outputs, as values by position."""
        self.apply(plan.operations)
        tokens = sum(len(run.tokens) for run in plan.runs)
        assert tokens <= self.limits.batch_tokens, "the batch is too large"
        assert sum(run.outputs for run in plan.runs) <= self.limits.batch_outputs
        assert tokens <= self.limits.cells - len(self.cells()), "the batch does not fit the pool"
        slots = [run.slot for run in plan.runs]
        assert slots == sorted(set(slots))
        pairs = list(zip(plan.sequences, plan.runs, strict=True))
        if fault == "damaged":
            for sequence, run in pairs:
                self.slots[run.slot].append(Cell(0, -1, sequence.request.salt))
        if fault and plan.runs:
            raise DecodeError(fault, damaged=fault == "damaged")
        return {sequence: self._decode(sequence.request, run) for sequence, run in pairs}

    def _decode(self, request, run):
        cells = self.slots[run.slot]
        assert run.tokens and run.position == len(cells), "positions must be consecutive"
        assert run.end < request.window and run.outputs <= len(run.tokens)
        assert all(cell.salt == request.salt for cell in cells), "a cell crossed between salts"
        for token in run.tokens:
            cells.append(Cell(token, attend([cell.value for cell in cells], token), request.salt))
        return {at: cells[at].value for at in range(run.end - run.outputs, run.end)}
