"""The record of a job: what it is, and every finished row. docs/batch.md gives the format.

A row is finished once it is committed here. Only committed rows reach the output.
"""

import sqlite3
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import msgspec

from slotwise.jobs.recipe import Recipe
from slotwise.jobs.results import Result
from slotwise.jobs.rows import refusal

VERSION = 1
_APPLICATION_ID = int.from_bytes(b"slot")
_SCHEMA = f"""
PRAGMA journal_mode = WAL;
BEGIN;
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {VERSION};
CREATE TABLE job (model TEXT NOT NULL, recipe TEXT NOT NULL);
CREATE TABLE rows (
    position INTEGER PRIMARY KEY,
    digest BLOB NOT NULL,
    attempt INTEGER NOT NULL,
    cause TEXT,
    prompt_tokens INTEGER NOT NULL,
    completion_tokens INTEGER NOT NULL,
    lines BLOB NOT NULL
);
"""


class Journal:
    def __init__(self, database: sqlite3.Connection, model: str, recipe: Recipe) -> None:
        self._database = database
        self.model = model
        self.recipe = recipe

    @classmethod
    def create(cls, path: Path, model: str, recipe: Recipe) -> "Journal":
        for suffix in ("", "-wal", "-shm"):
            Path(f"{path}{suffix}").unlink(missing_ok=True)
        database = _connect(path)
        database.executescript(_SCHEMA)
        database.execute("INSERT INTO job VALUES (?, ?)", (model, recipe.to_json()))
        database.commit()
        return cls(database, model, recipe)

    @classmethod
    def find(cls, path: Path) -> "Journal | None":
        """The journal at `path`, if it holds any finished row."""
        if not path.exists():
            return None
        try:
            with closing(_connect(path)) as database:
                job = _read_job(database)
        except sqlite3.OperationalError:  # the disk or a lock, which says nothing about the file
            raise
        except (sqlite3.DatabaseError, msgspec.DecodeError) as error:
            raise refusal(
                f"{path} is no usable journal: {error}; --overwrite replaces it"
            ) from None
        return cls(_connect(path), *job) if job else None

    def add(self, result: Result) -> None:
        self._database.execute(
            "INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?, ?)",
            (
                result.row.position,
                result.row.digest,
                result.attempt,
                result.cause,
                result.prompt_tokens,
                result.completion_tokens,
                result.lines,
            ),
        )

    def commit(self) -> None:
        self._database.commit()

    def close(self) -> None:
        self._database.close()

    def digest(self, position: int) -> bytes | None:
        return self._bytes("SELECT digest FROM rows WHERE position = ?", position)

    def lines_after(self, position: int) -> Iterator[bytes]:
        """The output of the rows after `position`, up to the first that is not finished."""
        while lines := self._bytes("SELECT lines FROM rows WHERE position = ?", position + 1):
            yield lines
            position += 1

    def last_position(self) -> int:
        return self._database.execute("SELECT max(position) FROM rows").fetchone()[0] or 0

    def causes(self, limit: int) -> Counter[str | None]:
        """Counts the finished rows up to `limit` by why they failed; None if they did not."""
        query = "SELECT cause, count(*) FROM rows WHERE position <= ? GROUP BY cause"
        return Counter(dict(self._database.execute(query, (limit,))))

    def _bytes(self, query: str, position: int) -> bytes | None:
        found = self._database.execute(query, (position,)).fetchone()
        return found[0] if found else None


def _connect(path: Path) -> sqlite3.Connection:
    database = sqlite3.connect(path, timeout=0, check_same_thread=False)
    # Exclusive WAL needs no shared memory, which network disks lack. FULL keeps the output from
    # being ahead of the journal after a power cut.
    database.executescript("PRAGMA locking_mode = EXCLUSIVE; PRAGMA synchronous = FULL")
    return database


def _read_job(database: sqlite3.Connection) -> tuple[str, Recipe] | None:
    if not database.execute("SELECT 1 FROM sqlite_master").fetchall():
        return None  # killed while it was being created
    if database.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
        raise sqlite3.DatabaseError("another program wrote it")
    if database.execute("PRAGMA user_version").fetchone()[0] > VERSION:
        raise sqlite3.DatabaseError("a newer slotwise wrote it")
    query = "SELECT model, recipe FROM job WHERE EXISTS (SELECT 1 FROM rows)"
    job = database.execute(query).fetchone()
    return (job[0], msgspec.json.decode(job[1], type=Recipe)) if job else None
