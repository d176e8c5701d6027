import random
from array import array

import numpy as np

from slotwise.engine.core.ledger import Ledger
from slotwise.engine.core.step import Fork
from slotwise.kernels.cuda.pool import CellTable

CELLS, SLOTS = 200, 6


def test_the_table_counts_cells_as_the_ledger_does():
    rng, ledger, table = random.Random(0), Ledger(), CellTable(CELLS, SLOTS, CELLS)
    texts, held = {slot: [] for slot in range(SLOTS)}, {}
    for stamp in range(3000):
        slot, source = rng.sample(range(SLOTS), 2)
        if slot not in ledger.tips and texts[source]:
            texts[slot] = texts[source][: rng.randint(1, len(texts[source]))]
            ledger.fork(source, slot, len(texts[slot]))
        elif slot not in ledger.tips:
            ledger.open(slot, "")
        elif rng.random() < 0.4:
            texts[slot] = texts[slot][: rng.choice([0, rng.randint(0, len(texts[slot]))])]
            ledger.trim(slot, len(texts[slot])) if texts[slot] else ledger.close(slot)
        elif count := min(rng.randint(1, 60), CELLS - ledger.used):
            positions = np.arange(count, dtype=np.int32) + len(texts[slot])
            held |= dict.fromkeys(table.extend(np.full(count, slot), positions).tolist(), stamp)
            texts[slot] += [stamp] * count
            ledger.extend(slot, array("i", [stamp] * count))
        for operation in ledger.take_operations():
            table.fork(*operation) if isinstance(operation, Fork) else table.trim(*operation)
        assert table.free_cells == CELLS - ledger.used
        assert [held[cell] for cell in table.cells[slot, : table.lengths[slot]]] == texts[slot]
