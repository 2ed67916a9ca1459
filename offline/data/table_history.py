"""The history of a table: every version of every row, from a user's file and from what `collect` has kept."""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import msgspec

from rankstream.features.columns.keys import Key, join_key
from rankstream.features.graph.tables import LiveTable, Table
from rankstream.features.runtime.row_cache import Row
from rankstream.features.runtime.versions import place_of, versioned_columns
from rankstream.offline.data.files import DataError, read_lines
from rankstream.offline.data.table_reader import read_table
from rankstream.offline.data.tables import collected_folder, find_table, table_files
from rankstream.ranking.formats.row_keys import read_key
from rankstream.ranking.formats.rows import RowDecoder, as_row, read_row
from rankstream.ranking.messages.errors import InvalidMessage

NO_VERSION = -1
"""The version of a row that is from a file, and not from a topic."""
_CLEARED = -2
_SAMPLED_ROWS = 200
_SCHEMA = "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; CREATE TABLE rows (key, time, number, cells)"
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


class Versions(msgspec.Struct, frozen=True, gc=False):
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


def write_history(
    table: Table, data: Path, target: Path, file: Path | None = None, may_be_absent: bool = False
) -> None:
    """Write the file that `TableHistory` reads, from a data directory, or else from one table `file`."""
    parts = collected_parts(data, table.name) if isinstance(table, LiveTable) and not file else []
    source = file or (find_table(data, table.name) if table_files(data, table.name) else None)
    if not (source or parts or may_be_absent):
        raise DataError(
            f"live table {table.name!r} needs {data / 'tables' / table.name}.parquet, .csv or .jsonl, or the history "
            "that `rankstream collect` writes"
        )
    with closing(sqlite3.connect(target)) as database:
        database.executescript(_SCHEMA)
        if source:
            _insert(database, file_versions(source, table))
        database.execute("CREATE INDEX by_key ON rows (key)")
        decoder = RowDecoder(table)
        for change in (change for part in parts for change, _ in collected_changes(part)):
            if change.clears:
                database.execute(
                    "INSERT INTO rows SELECT DISTINCT key, ?, ?, NULL FROM rows", (change.valid_from, _CLEARED)
                )
            else:
                with suppress(InvalidMessage):  # The workers have refused it too.
                    _insert(database, [_collected(database, table, decoder, change)])
        database.commit()


def file_versions(source: Path, table: Table) -> Iterator[_Version]:
    """The versions in a user's table file. Their cells are in the order of the columns' names."""
    positions = [table.key_size + list(table.columns).index(name) for name in sorted(table.columns)]
    with read_table(source, table.columns, table.key or ()) as file:
        file.check_keys()
        for batch in file.versions():
            columns = [column.to_pylist() for column in batch.columns]
            keys, values = join_key(columns[: table.key_size]), [columns[position] for position in positions]
            for key, start_ms, end_ms, is_deleted, *cells in zip(keys, *columns[-3:], *values, strict=True):
                yield key, start_ms, NO_VERSION, None if is_deleted else cells
                if end_ms is not None and not is_deleted:
                    yield key, end_ms, NO_VERSION, None


def _insert(database: sqlite3.Connection, versions: Iterable[_Version]) -> None:
    rows = (
        (_encode(key), time_ms, number, None if cells is None else _encode([number, *cells]))
        for key, time_ms, number, cells in versions
    )
    database.executemany("INSERT INTO rows VALUES (?, ?, ?, ?)", rows)


def _collected(database: sqlite3.Connection, table: Table, decoder: RowDecoder, change: CollectedChange) -> _Version:
    key = read_key(change.key.encode(), table.key)
    row = None if change.deleted else read_row(bytes(change.row))
    if row is None:
        return key, change.valid_from, change.version, None
    values, unchanged = decoder.cells(row)
    if unchanged:
        latest = "SELECT cells FROM rows WHERE key = ? ORDER BY rowid DESC LIMIT 1"
        (before,) = database.execute(latest, (_encode(key),)).fetchone() or (None,)
        cells_before = _decode(before)[1:] if before else values
        for position in unchanged:
            values[position] = cells_before[position]
    return key, change.valid_from, change.version, values


def _in_order(records: Sequence[tuple[int, int, str | None]]) -> list[tuple[int, int, str | None]]:
    """A key's versions, each a time, a number and a row's id, in the order in which the workers let them win.

    One that follows another in a partition is not valid before it, whatever its time. Among partitions the latest time
    wins, and a delete wins a tie.
    """
    latest_ms: dict[int, int] = {}
    last_positions, versions, cleared_ms = {}, [], 0
    for position, (time_ms, number, row_id) in enumerate(records):
        if number == _CLEARED:
            time_ms = cleared_ms = max(time_ms, *latest_ms.values(), cleared_ms)
        elif number != NO_VERSION:
            partition, _ = place_of(number)
            time_ms = latest_ms[partition] = max(time_ms, latest_ms.get(partition, 0), cleared_ms)
            last_positions[partition] = position
        versions.append((time_ms, number, row_id))
    final_deletes = {position for position in last_positions.values() if versions[position][2] is None}
    order = sorted(range(len(versions)), key=lambda position: (versions[position][0], position in final_deletes))
    return [versions[position] for position in order]


class TableHistory:
    """A table's history on disk, of which only what is asked for is read."""

    def __init__(self, table: Table, file: Path) -> None:
        self.columns = versioned_columns(table)
        self._database = sqlite3.connect(f"{file.absolute().as_uri()}?immutable=1", uri=True, check_same_thread=False)

    def versions(self, key: Key | None) -> Versions:
        """The versions of a key. A missing key has none."""
        query = "SELECT time, number, iif(cells NOT NULL, rowid || '', NULL) FROM rows WHERE key = ? ORDER BY rowid"
        records = self._database.execute(query, (_encode(key),)).fetchall()
        return Versions(*zip(*_in_order(records), strict=True)) if records else Versions((), (), ())

    def size(self) -> int:
        """The number of versions that are rows."""
        (count,) = self._database.execute("SELECT count(cells) FROM rows").fetchone()
        return int(count)

    def row(self, row_id: Key) -> Row:
        """The row of a version."""
        (cells,) = self._database.execute("SELECT cells FROM rows WHERE rowid = ?", (row_id,)).fetchone()
        return as_row(self.columns, _decode(cells))

    def cells(self, column: str) -> Iterator[tuple[Any, Any]]:
        """One column's cell in every version of every row, each after its key."""
        return ((key, cell) for _, key, cell in self.versions_of_column(column))

    def versions_of_column(self, column: str) -> Iterator[tuple[str, Any, Any]]:
        """The same, with each version's id first."""
        rows = self._database.execute("SELECT rowid || '', key, cells FROM rows WHERE cells NOT NULL")
        return ((row_id, _decode(key), as_row(self.columns, _decode(cells))[column]) for row_id, key, cells in rows)

    def sample(self) -> list[Row]:
        """Some of its rows."""
        (count,) = self._database.execute("SELECT coalesce(max(rowid), 0) FROM rows").fetchone()
        ids = range(1, count + 1, max(1, count // _SAMPLED_ROWS))
        query = f"SELECT cells FROM rows WHERE cells NOT NULL AND rowid IN ({', '.join(map(str, ids))})"
        return [as_row(self.columns, _decode(cells)) for (cells,) in self._database.execute(query)]
