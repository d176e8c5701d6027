"""A pool of cells without a model.

A cell's value hashes all the cells that its token attended to, and the next token comes from the
last value. So a sequence that sees one wrong cell goes on with other tokens.
"""

from dataclasses import dataclass

from slotwise.core.step import DecodeError, Fork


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

    def execute(self, plan, fault=None):
        """Returns the last value of each run that samples."""
        for operation in plan.operations:
            self._apply(operation)
        tokens = sum(len(run.tokens) for run in plan.runs)
        assert tokens <= self.limits.batch_tokens, "the batch is too large"
        assert tokens <= self.limits.cells - len(self.cells()), "the batch does not fit the pool"
        slots = [run.slot for run in plan.runs]
        assert slots == sorted(set(slots))
        if fault == "damaged":
            for run in plan.runs:
                self.slots[run.slot].append(Cell(0, -1, run.sequence.request.salt))
        if fault and plan.runs:
            raise DecodeError(fault, damaged=fault == "damaged")
        for run in plan.runs:
            self._decode(run)
        return [(run.sequence, self.slots[run.slot][-1].value) for run in plan.runs if run.samples]

    def _apply(self, operation):
        if isinstance(operation, Fork):
            source, target, length = operation
            assert self.limits.forks_anywhere and not self.slots[target]
            assert length <= len(self.slots[source])
            self.slots[target] = self.slots[source][:length]
        else:
            assert self.limits.forks_anywhere or operation.length == 0
            del self.slots[operation.slot][operation.length :]

    def _decode(self, run):
        cells, request = self.slots[run.slot], run.sequence.request
        assert run.tokens and run.position == len(cells), "positions must be consecutive"
        assert run.position + len(run.tokens) < request.window
        assert all(cell.salt == request.salt for cell in cells), "a cell crossed between salts"
        for token in run.tokens:
            cells.append(Cell(token, attend([cell.value for cell in cells], token), request.salt))
