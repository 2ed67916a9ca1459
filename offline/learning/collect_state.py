"""The database in which `collect` keeps its offsets and whatever it has not written yet."""

import hashlib
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import filelock

from rankstream.features.columns.values import as_text
from rankstream.offline.data.files import DataError
from rankstream.offline.learning.migrations import FormerlyForgotten
from rankstream.ranking.counters.event_join import EventJoin
from rankstream.ranking.counters.rows import Forgotten, user_hash
from rankstream.ranking.messages.arrivals import Arrival, Fingerprint, ReadPosition, Skip
from rankstream.ranking.messages.feedback import JOIN_WINDOW_MS, Windows

_SCHEMA = """
PRAGMA secure_delete = ON;
CREATE TABLE IF NOT EXISTS offsets (topic TEXT, partition INTEGER, next INTEGER, PRIMARY KEY (topic, partition));
CREATE TABLE IF NOT EXISTS last_records (
    topic TEXT, partition INTEGER, offset INTEGER, time INTEGER, key_checksum INTEGER, value_checksum INTEGER,
    PRIMARY KEY (topic, partition)
);
CREATE TABLE IF NOT EXISTS held (request TEXT, kind TEXT, time INTEGER, value BLOB);
CREATE INDEX IF NOT EXISTS held_by_request ON held (request, kind, time);
CREATE TABLE IF NOT EXISTS closed (request BLOB PRIMARY KEY, time INTEGER) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS closed_by_time ON closed (time);
CREATE TABLE IF NOT EXISTS changes (name TEXT, key BLOB, line BLOB);
CREATE TABLE IF NOT EXISTS skipped (name TEXT, partition INTEGER, start INTEGER, stop INTEGER, time INTEGER);
CREATE TABLE IF NOT EXISTS occurrences (day TEXT, line BLOB);
CREATE TABLE IF NOT EXISTS facts (name TEXT PRIMARY KEY, value);
CREATE TABLE IF NOT EXISTS forgotten_users (user TEXT PRIMARY KEY, time INTEGER);
"""
_DEEPEST_FIELD = 4


class CollectState:
    """The open database. What has not been committed is rolled back."""

    def __init__(self, database: sqlite3.Connection) -> None:
        database.executescript(_SCHEMA)
        self._database, self.execute = database, database.execute
        self.facts: dict[str, Any] = dict(database.execute("SELECT * FROM facts"))
        self._forgotten = Forgotten(database.execute("SELECT * FROM forgotten_users"))
        self._formerly_forgotten = FormerlyForgotten(database, digest)
        self.join = EventJoin(database, Windows(JOIN_WINDOW_MS), self._forgotten)

    def commit(self) -> None:
        """Make the changes last, with the facts."""
        self._database.executemany("REPLACE INTO facts VALUES (?, ?)", self.facts.items())
        self._database.commit()

    def positions(self) -> dict[tuple[str, int], ReadPosition]:
        """How far each partition has been read."""
        last_records = {(row[0], row[1]): Fingerprint(*row[2:]) for row in self.execute("SELECT * FROM last_records")}
        return {
            (topic, partition): ReadPosition(next_offset, last_records.get((topic, partition)))
            for topic, partition, next_offset in self.execute("SELECT * FROM offsets")
        }

    def advance(self, items: Iterable[Arrival | Skip]) -> None:
        """Move the positions past these items."""
        next_offsets, last_arrivals = {}, {}
        for item in items:
            place = item.topic, item.partition
            if isinstance(item, Arrival):
                next_offsets[place], last_arrivals[place] = item.offset + 1, item
                continue
            next_offsets[place] = item.offsets.stop
            if item.is_reset:
                last_arrivals.pop(place, None)
                self.execute("DELETE FROM last_records WHERE topic = ? AND partition = ?", place)
        for place, offset in next_offsets.items():
            self.execute("REPLACE INTO offsets VALUES (?, ?, ?)", (*place, offset))
        for place, arrival in last_arrivals.items():
            self.execute("REPLACE INTO last_records VALUES (?, ?, ?, ?, ?, ?)", (*place, *arrival.fingerprint))

    def forget(self, users: Mapping[str, int]) -> None:
        """Take these users as forgotten, each at a time and by their hash."""
        new = {user: time_ms for user, time_ms in users.items() if time_ms > self._forgotten.get(user, -1)}
        self._forgotten.update(new)
        self._database.executemany("REPLACE INTO forgotten_users VALUES (?, ?)", new.items())
        for _ in self.join.forget(new):
            pass

    def is_forgotten(self, fields: Iterable[tuple[str, str]], time_ms: int) -> bool:
        """Whether one of some fields, each with its value, names a user who was forgotten at this time or later."""
        if not (self._forgotten or self._formerly_forgotten):
            return False
        return any(
            max(self._forgotten.get(user_hash(*field), -1), self._formerly_forgotten.time_ms(*field)) >= time_ms
            for field in fields
        )

    def is_closed(self, request: str) -> bool:
        """Whether a request's example was written lately."""
        return bool(self.execute("SELECT 1 FROM closed WHERE request = ?", (digest(request),)).fetchone())


@contextmanager
def open_state(folder: Path, wait_s: float = 600) -> Iterator[CollectState]:
    """The state of a data directory, for one holder at a time."""
    hidden = folder / ".collect"
    hidden.mkdir(parents=True, exist_ok=True)
    try:
        with filelock.FileLock(hidden / "lock", wait_s), closing(sqlite3.connect(hidden / "state.db")) as database:
            yield CollectState(database)
    except filelock.Timeout:
        raise DataError(f"another `collect` or `forget` is still working in {folder}") from None
    except sqlite3.Error as error:
        raise DataError(f"cannot use {hidden / 'state.db'}: {error}") from None


def digest(text: str) -> bytes:
    """A short hash of an id, so that the state need not hold it."""
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=12).digest()


def fields_of(record: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Each field that may name a user in an example, a request or an event, with its value."""
    outcomes = record.get("outcomes")
    for part in (record, *(outcomes if isinstance(outcomes, list) else ())):
        if isinstance(part, dict):
            yield from key_fields(part.get("keys"))
    yield from _scalars(record.get("shared"), "", _DEEPEST_FIELD)


def key_fields(keys: Any) -> Iterator[tuple[str, str]]:
    """The same for the keys of counters, whose names may come after a table's."""
    return ((name.rpartition(" ")[2], value) for name, value in _scalars(keys, "", 1))


def _scalars(fields: Any, prefix: str, depth: int) -> Iterator[tuple[str, str]]:
    for name, value in fields.items() if isinstance(fields, dict) and depth else ():
        is_text = isinstance(value, str | int) or (isinstance(value, float) and value.is_integer())
        if is_text:
            yield f"{prefix}{name}", as_text(value) or ""
        else:
            yield from _scalars(value, f"{prefix}{name}.", depth - 1)
