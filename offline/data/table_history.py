"""The history of a table: every version of every row, from a user's file and from what `collect` has kept."""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from rankstream.features.columns.keys import Key
from rankstream.features.graph.tables import LiveTable, Table
from rankstream.features.runtime.live_tables import versioned_columns
from rankstream.features.runtime.row_cache import Row
from rankstream.models.errors import InvalidMessage
from rankstream.models.wire.rows import RowDecoder, as_row, read_key
from rankstream.offline.data.files import DataError, read_lines
from rankstream.offline.data.tables import collected_folder, find_table, table_files, table_versions

NO_VERSION = -1
"""The version of a row that is from a file, and not from a topic."""
_CLEARED = -2
_SAMPLED_ROWS = 200
_encode, _decode = msgspec.msgpack.encode, msgspec.msgpack.decode

_Version = tuple[Key, int, int, Sequence[Any] | None]
"""A key, the time from which it is valid, the number of its record, and its cells unless it is a delete."""


class CollectedChange(msgspec.Struct, frozen=True, omit_defaults=True):
    """One line of a collected history, which is one record of a live table's topic."""

    key: str
    valid_from: int
    version: int
    deleted: bool = False
    row: msgspec.Raw = msgspec.Raw()
    clears: bool = False
    """Whether it says that the topic was made anew, which deletes every row."""


class Versions(NamedTuple):
    """The versions of one key, oldest first."""

    times: Sequence[int]
    numbers: Sequence[int]
    ids: Sequence[str | None]
    """The id by which each one's row is fetched, or `None` for a delete."""


def collected_parts(data: Path, name: str) -> list[Path]:
    """The files of a live table's collected history, oldest first."""
    return sorted(collected_folder(data, name).glob("part-*.jsonl.gz"))


def collected_changes(file: Path) -> Iterator[tuple[CollectedChange, bytes]]:
    """Each change in such a file, with its line."""
    for place, line in read_lines(file):
        try:
            yield msgspec.json.decode(line, type=CollectedChange), line
        except msgspec.DecodeError as error:
            raise DataError(f"{place}: {error}") from None


def write_history(table: Table, data: Path, target: Path, file: Path | None = None) -> None:
    """Write the file that `TableHistory` reads, from a data directory, or else from one table `file`."""
    parts = collected_parts(data, table.name) if isinstance(table, LiveTable) and not file else []
    if not (file or parts or table_files(data, table.name)):
        raise DataError(
            f"live table {table.name!r} needs {data / 'tables' / table.name}.parquet, .csv or .jsonl, or the history "
            "that `rankstream collect` writes"
        )
    if source := file or (table_files(data, table.name) and find_table(data, table.name)):
        versions: Iterable[_Version] = (
            (key, at, NO_VERSION, cells) for key, at, cells in table_versions(source, table)
        )
    with closing(sqlite3.connect(target)) as database:
        database.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; CREATE TABLE rows (key, time, number, cells)"
        )
        _insert(database, versions if source else ())
        changes = (change for part in parts for change, _ in collected_changes(part))
        for clears, some in groupby(changes, attrgetter("clears")):
            if clears:
                deletes = f"INSERT INTO rows SELECT DISTINCT key, ?, {_CLEARED}, NULL FROM rows"
                database.execute(deletes, (next(some).valid_from,))
            else:
                _insert(database, _collected(table, some))
        database.executescript("CREATE INDEX by_key ON rows (key)")


def _insert(database: sqlite3.Connection, versions: Iterable[_Version]) -> None:
    rows = (
        (_encode(key), at, number, None if cells is None else _encode([number, *cells]))
        for key, at, number, cells in versions
    )
    database.executemany("INSERT INTO rows VALUES (?, ?, ?, ?)", rows)


def _collected(table: Table, changes: Iterable[CollectedChange]) -> Iterator[_Version]:
    decode = RowDecoder(table).decode
    for change in changes:
        with suppress(InvalidMessage):  # The workers have refused it too.
            cells = None if change.deleted else decode(bytes(change.row))
            yield read_key(change.key.encode(), table.key_size), change.valid_from, change.version, cells


class TableHistory:
    """A table's history on disk, of which only what is asked for is read."""

    def __init__(self, table: Table, file: Path) -> None:
        self.columns = versioned_columns(table)
        self._database = sqlite3.connect(f"{file.absolute().as_uri()}?immutable=1", uri=True, check_same_thread=False)

    def versions(self, key: Key) -> Versions:
        """The versions of a key. One that was sent after another is not valid before it, whatever its time."""
        query = "SELECT time, number, iif(cells NOT NULL, rowid || '', NULL) FROM rows WHERE key = ? ORDER BY rowid"
        found = self._database.execute(query, (_encode(key),)).fetchall()
        latest_ms = 0
        for at, (time_ms, number, row_id) in enumerate(found):
            if number != NO_VERSION:
                found[at] = (latest_ms := max(latest_ms, time_ms)), number, row_id
        return (
            Versions(*zip(*sorted(found, key=lambda version: version[0]), strict=True))
            if found
            else Versions((), (), ())
        )

    def row(self, row_id: Key) -> Row:
        """The row of a version."""
        (cells,) = self._database.execute("SELECT cells FROM rows WHERE rowid = ?", (row_id,)).fetchone()
        return as_row(self.columns, _decode(cells))

    def cells(self, column: str) -> Iterator[Any]:
        """One column's cell in every version of every row."""
        rows = self._database.execute("SELECT cells FROM rows WHERE cells NOT NULL")
        return (as_row(self.columns, _decode(cells))[column] for (cells,) in rows)

    def sample(self) -> list[Row]:
        """Some of its rows."""
        (count,) = self._database.execute("SELECT coalesce(max(rowid), 0) FROM rows").fetchone()
        ids = range(1, count + 1, max(1, count // _SAMPLED_ROWS))
        query = f"SELECT cells FROM rows WHERE cells NOT NULL AND rowid IN ({', '.join(map(str, ids))})"
        return [as_row(self.columns, _decode(cells)) for (cells,) in self._database.execute(query)]
