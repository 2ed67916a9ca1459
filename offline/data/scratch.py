"""Sorting and joining on disk, for logs that are larger than memory."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import groupby
from operator import itemgetter
from typing import Any

import msgspec

from rankstream.offline.data.files import DataError


@contextmanager
def scratch_database() -> Iterator[sqlite3.Connection]:
    """A file in the temporary folder, which SQLite deletes."""
    try:
        with closing(sqlite3.connect("")) as database:
            database.execute("PRAGMA journal_mode = OFF")
            yield database
    except sqlite3.OperationalError as error:
        raise DataError(f"cannot use the temporary folder (TMPDIR): {error}") from None


class Groups:
    """Rows by key, in their own order. Groups come in the order of their earliest time, then of their first row."""

    def __init__(self, database: sqlite3.Connection, rows: Iterable[tuple[str, int | None, Any]]) -> None:
        self._database = database
        database.execute("CREATE TABLE rows (key TEXT, time INTEGER, row BLOB)")
        encode = msgspec.msgpack.encode
        database.executemany("INSERT INTO rows VALUES (?, ?, ?)", ((key, time, encode(row)) for key, time, row in rows))
        database.execute("CREATE INDEX by_key ON rows (key)")
        database.execute(
            "CREATE TABLE keys AS SELECT key FROM rows GROUP BY key "
            "ORDER BY min(time), CASE WHEN min(time) IS NULL THEN min(rowid) ELSE key END"
        )

    def __iter__(self) -> Iterator[tuple[str, list[Any]]]:
        found = self._database.execute(
            "SELECT key, row FROM keys CROSS JOIN rows USING (key) ORDER BY keys.rowid, rows.rowid"
        )
        for key, rows in groupby(found, itemgetter(0)):
            yield key, [msgspec.msgpack.decode(row) for _, row in rows]
