"""The rows left to run, kept on disk, in an order that holds shared prefixes together.

The prompts form a tree of prefixes. A row's path lists the branches that lead to it, each as
(depth, the first row to take it). Sorted by path, the rows walk the tree depth first, and rows
that share nothing stay in input order. The walk is cut into stretches, which take turns by their
earliest row: the output is in input order, and would otherwise wait for a whole large branch.
"""

import sqlite3
import struct
from collections.abc import Awaitable, Callable, Iterator
from zlib import crc32

from slotwise.jobs.rows import Row
from slotwise.jobs.task import Attempt, RowCost
from slotwise.request.flight import Flight, Out

STRETCH_ROWS = 512
# In flight, both for each runner.
MAX_ROWS = 512  # twice the most slots, so that a freed slot finds a row waiting
MAX_BYTES = 96 << 20  # well under the supervisor's own limit
_RUNNER_CAPACITY = 1 << 48
_BLOCK_BYTES = 64
_HASH_BYTES = 4  # a collision only costs a prefill
_BRANCH = struct.Struct(">IQ")
_DEEPEST = 2**32 - 1  # depths are subtracted from it, so that the deepest branch sorts first

_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA temp_store = FILE;
CREATE TABLE rows (
    position INTEGER PRIMARY KEY, source, broken, attempt, earlier_lines, choices, size_bytes
);
CREATE TABLE tree (blocks, path, position, PRIMARY KEY (blocks, position)) WITHOUT ROWID;
"""
_NEIGHBOURS = """
SELECT * FROM (SELECT blocks, path FROM tree WHERE blocks < ?1 ORDER BY blocks DESC LIMIT 1)
UNION ALL
SELECT * FROM (SELECT blocks, path FROM tree WHERE blocks >= ?1 ORDER BY blocks LIMIT 1)
"""
_SORT = """
CREATE TABLE turns AS
WITH walk AS (SELECT position, row_number() OVER (ORDER BY path) - 1 AS step FROM tree)
SELECT position FROM walk ORDER BY min(position) OVER (PARTITION BY step / ?), step
"""


class Agenda:
    def __init__(self) -> None:
        # With no name, this is a temporary file that not even kill -9 leaves behind.
        self._database = sqlite3.connect("", check_same_thread=False)
        self._database.executescript(_SCHEMA)

    def add(self, attempt: Attempt, cost: RowCost) -> None:
        """Takes rows in input order."""
        row, prompt = attempt.row, cost.prompt
        ends = range(_BLOCK_BYTES, len(prompt) + 1, _BLOCK_BYTES)
        blocks = b"".join(
            crc32(prompt[at - _BLOCK_BYTES : at]).to_bytes(_HASH_BYTES) for at in ends
        )
        values = (row.position, row.source, row.broken, attempt.number, attempt.earlier_lines)
        self._write(
            "INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?, ?)",
            *(*values, cost.choices, cost.size_bytes),
        )
        path = self._path(blocks, row.position)
        self._write("INSERT INTO tree VALUES (?, ?, ?)", blocks, path, row.position)

    def sort(self) -> None:
        self._write(_SORT, STRETCH_ROWS)

    def __iter__(self) -> Iterator[tuple[Attempt, RowCost]]:
        query = "SELECT rows.* FROM turns CROSS JOIN rows USING (position) ORDER BY turns.rowid"
        for *row, number, earlier_lines, choices, size_bytes in self._database.execute(query):
            yield Attempt(Row(*row), number, earlier_lines), RowCost(b"", choices, size_bytes)

    def flight(
        self,
        work: Callable[[Attempt], Awaitable[Out]],
        max_choices: int,
        runners: Callable[[], int] = lambda: 1,
    ) -> Flight[tuple[Attempt, RowCost], Out]:
        """Keeps a bounded number of rows at the model. They end in any order."""

        def weigh(entry: tuple[Attempt, RowCost]) -> int:
            """By the limit that the row takes the largest share of."""
            cost = entry[1]
            shares = (1, MAX_ROWS), (cost.choices, max_choices), (cost.size_bytes, MAX_BYTES)
            return max(_RUNNER_CAPACITY * part // whole for part, whole in shares)

        def capacity() -> int:
            return _RUNNER_CAPACITY * max(1, runners())

        return Flight(lambda entry, _: work(entry[0]), self, capacity, weigh=weigh)

    def close(self) -> None:
        self._database.close()

    def _path(self, blocks: bytes, position: int) -> bytes:
        """The earlier row that shares the most with this one is next to it in sorted order."""
        neighbours = self._database.execute(_NEIGHBOURS, (blocks,))
        shared = ((_shared_blocks(blocks, other), path) for other, path in neighbours)
        depth, path = max(shared, default=(0, b""))
        while path and (above := _DEEPEST - _BRANCH.unpack(path[-_BRANCH.size :])[0]) >= depth - 1:
            # One block more may be one letter more, which is no reason to reorder.
            depth, path = min(depth, above), path[: -_BRANCH.size]
        return path + _BRANCH.pack(_DEEPEST - depth, position)

    def _write(self, statement: str, *values: object) -> None:
        try:
            self._database.execute(statement, values)
        except sqlite3.OperationalError as error:
            raise OSError(
                f"cannot copy the rows to a temporary file: {error}; set TMPDIR"
            ) from None


def _shared_blocks(left: bytes, right: bytes) -> int:
    size = min(len(left), len(right))
    difference = int.from_bytes(left[:size]) ^ int.from_bytes(right[:size])
    return (8 * size - difference.bit_length()) // (8 * _HASH_BYTES)
