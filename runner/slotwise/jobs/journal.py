"""The record of a job: what it is, and every finished row. docs/files.md gives the format.

A row is finished once it is committed here. Only committed rows reach the output.
A new result for a row waits in `replacements` until the output has given up the old one.
"""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import msgspec

from slotwise.data.rows import Line
from slotwise.jobs.errors import occupied
from slotwise.jobs.task import CUT_MARK, LOOP_MARK, Attempt, Result

VERSION = 1
_APPLICATION_ID = int.from_bytes(b"slot")
_COLUMNS = """
    position INTEGER PRIMARY KEY,
    digest BLOB NOT NULL,
    round INTEGER NOT NULL,
    attempt INTEGER NOT NULL,
    cause TEXT,
    lines BLOB NOT NULL
"""
_SCHEMA = f"""
PRAGMA journal_mode = WAL;
BEGIN;
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {VERSION};
CREATE TABLE job (state TEXT NOT NULL);
CREATE TABLE rows ({_COLUMNS});
CREATE TABLE replacements ({_COLUMNS});
"""
_INSERT = "INSERT OR IGNORE INTO rows VALUES (?, ?, ?, ?, ?, ?)"
_INSERT_REPLACEMENT = "INSERT OR REPLACE INTO replacements VALUES (?, ?, ?, ?, ?, ?)"
_PRAGMAS = """
PRAGMA locking_mode = EXCLUSIVE;  -- needs no shared memory, which network disks lack
PRAGMA synchronous = FULL;        -- a power cut never leaves the output ahead of the journal
PRAGMA fullfsync = ON;            -- on macOS too
PRAGMA wal_autocheckpoint = 1;    -- between commits, the main file alone is the whole journal
"""


class State(msgspec.Struct):
    kind: str
    model: str
    settings: str
    # A round is a run with all its resumptions. It gives a failed row its retries once.
    round: int = 0
    round_retries: int | None = None  # None once the round is complete
    # The digests of the last files written at once, each with that of what it was made from.
    published: dict[str, str] = {}
    # How the input's rows were read when the job began. See migration.py.
    reading: int = 1


class JournalEntry(NamedTuple):
    digest: bytes
    round: int
    attempt: int
    cause: str | None
    lines: bytes  # empty, unless the row failed, or may have been cut off or looped


class Journal:
    def __init__(self, path: Path, database: sqlite3.Connection, state: State) -> None:
        self._path, self._database = path, database
        self.state = state

    @classmethod
    def create(cls, path: Path, state: State) -> "Journal":
        for suffix in ("", "-wal", "-shm"):
            Path(f"{path}{suffix}").unlink(missing_ok=True)
        with _named(path), ExitStack() as failing:
            database = _connect(path, failing)
            database.executescript(_SCHEMA)
            database.execute("INSERT INTO job VALUES (?)", (msgspec.json.encode(state).decode(),))
            database.commit()
            failing.pop_all()
        return cls(path, database, state)

    @classmethod
    def find(cls, path: Path) -> "Journal | None":
        """The journal at `path`, if it holds any finished row."""
        if not path.exists():
            return None
        with _named(path), ExitStack() as unused:
            try:
                database = _connect(path, unused)
                state = _read_state(database)
            except sqlite3.OperationalError:  # the disk or a lock, which says nothing of the file
                raise
            except (sqlite3.DatabaseError, msgspec.DecodeError) as error:
                raise occupied(f"{path} is no usable journal: {error}") from None
            if state is None:
                return None
            unused.pop_all()
        return cls(path, database, state)

    def record(self, finished: Iterable[tuple[Attempt, Result]]) -> None:
        this_round = self.state.round
        rows = [
            (
                each.row.position,
                each.row.digest,
                this_round,
                each.number,
                result.cause,
                result.lines,
            )
            for each, result in finished
        ]
        with _named(self._path), self._database as database:
            for values in rows:
                if not database.execute(_INSERT, values).rowcount:
                    database.execute(_INSERT_REPLACEMENT, values)

    def save_state(self) -> None:
        with _named(self._path), self._database as database:
            state = msgspec.json.encode(self.state).decode()
            database.execute("UPDATE job SET state = ?1 WHERE state != ?1", (state,))

    def first_replaced(self) -> int:
        return self._number("SELECT min(position) FROM replacements")

    def replace(self) -> None:
        with _named(self._path), self._database as database:
            database.execute("INSERT OR REPLACE INTO rows SELECT * FROM replacements")
            database.execute("DELETE FROM replacements")

    def entry(self, position: int) -> JournalEntry | None:
        lines = "iif(cause IS NOT NULL OR instr(lines, ?2) OR instr(lines, ?3), lines, x'')"
        select = f"SELECT digest, round, attempt, cause, {lines} FROM"
        where = "WHERE position = ?1"
        query = f"{select} replacements {where} UNION ALL {select} rows {where} LIMIT 1"
        found = self._database.execute(query, (position, CUT_MARK, LOOP_MARK)).fetchone()
        return JournalEntry(*found) if found else None

    def lines_after(self, position: int) -> Iterator[bytes]:
        """The output of the rows after `position`, up to the first that is not finished."""
        query = "SELECT position, lines FROM rows WHERE position > ? ORDER BY position"
        rows = self._database.execute(query, (position,))
        for wanted, (found, lines) in enumerate(rows, position + 1):
            if found != wanted:
                return
            yield lines

    def numbered_lines(self) -> Iterator[Line]:
        rows = enumerate(self.lines_after(0), 1)
        return ((position, line) for position, lines in rows for line in lines.splitlines())

    def last_position(self) -> int:
        return self._number("SELECT max(position) FROM rows")

    def close(self) -> None:
        self._database.close()

    def _number(self, query: str) -> int:
        return self._database.execute(query).fetchone()[0] or 0


def is_unfinished(path: Path) -> bool:
    """Whether this is the journal of a job that runs, or was stopped. It takes no lock."""
    if not path.is_file():
        return False
    query = "SELECT 1 FROM job WHERE json_extract(state, '$.round_retries') IS NOT NULL"
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)) as database:
            return bool(database.execute(query).fetchall())
    except sqlite3.DatabaseError:  # someone else's file, unless a commit is under way
        return Path(f"{path}-wal").exists()


@contextmanager
def _named(path: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise OSError(f"{path}: {error}") from error


def _connect(path: Path, stack: ExitStack) -> sqlite3.Connection:
    database = sqlite3.connect(path, timeout=0, check_same_thread=False)
    stack.callback(database.close)
    database.executescript(_PRAGMAS)
    return database


def _read_state(database: sqlite3.Connection) -> State | None:
    if not database.execute("SELECT 1 FROM sqlite_master").fetchall():
        return None  # killed while it was being created
    if database.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
        raise sqlite3.DatabaseError("another program wrote it")
    if database.execute("PRAGMA user_version").fetchone()[0] > VERSION:
        raise sqlite3.DatabaseError("a newer slotwise wrote it")
    job = database.execute("SELECT state FROM job WHERE EXISTS (SELECT 1 FROM rows)").fetchone()
    return msgspec.json.decode(job[0], type=State) if job else None
