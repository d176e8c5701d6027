"""Recounts the scheduler's books from nothing, and holds them against the backend's cells."""


def audit_ledger(ledger, backend):
    """Call it when the backend has applied all operations."""
    spans = list(ledger.roots.values())
    for span in spans:
        spans += span.children
    recount = sum(len(span.tokens) for span in spans)
    assert ledger.used == recount == len(backend.cells()), "the ledger miscounts"

    owners = {span: set() for span in spans}
    cells_by_place = {}
    for slot, cells in enumerate(backend.slots):
        places, span = [], ledger.tips.get(slot)
        while span:
            owners[span].add(slot)
            places[:0] = [(span, offset) for offset in range(len(span.tokens))]
            span = span.parent
        assert [span.tokens[offset] for span, offset in places] == [cell.token for cell in cells]
        for place, cell in zip(places, cells, strict=True):
            assert cells_by_place.setdefault(place, cell) is cell, "sharing that is not physical"
    for span in spans:
        assert span.owners == owners[span] != set()
        for child in span.children:
            assert child.parent is span and child.start == span.end and child.tokens
            assert span.parent is None or child.owners != span.owners


def audit_scheduler(scheduler, live):
    pool = scheduler.pool
    taken = [*pool.running.values(), *pool.cached]
    assert sorted(taken) == sorted(pool.ledger.tips), "a slot leaked or is held twice"
    assert sorted(map(id, [*pool.running, *scheduler.waiting])) == sorted(map(id, live))
    assert scheduler.waiting == sorted(scheduler.waiting, key=lambda sequence: sequence.rank)
    for sequence, slot in pool.running.items():
        assert pool.ledger.length(slot) == sequence.computed < len(sequence.tokens)
