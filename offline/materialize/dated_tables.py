"""Tables that change, as each logged request saw them."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache, partial
from operator import call
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from rankstream.features.candidates.vector_index import VectorIndex
from rankstream.features.columns.keys import Key, encode_keys
from rankstream.features.columns.layouts import Rows, picked
from rankstream.features.columns.types import Array
from rankstream.features.graph.tables import LiveTable, Query, Table
from rankstream.features.runtime.cached_tables import CachedTables, FetchedRows, WantedRows
from rankstream.features.runtime.sources import Search, TableReader
from rankstream.offline.data.files import DataError
from rankstream.offline.data.log import Log
from rankstream.offline.data.table_history import NO_VERSION, TableHistory, Versions, write_history
from rankstream.offline.data.table_reader import is_dated
from rankstream.offline.data.tables import table_files

_KEYS_KEPT = 2**17
_DEEPEST_SEARCH = 64
"""How many vectors of other times a search passes over, for each one that it wants."""


def history_file(folder: Path, table: Table) -> Path:
    """The place of a table's history in a scratch folder."""
    return folder / f"{table.name}.history"


def stage_history(table: Table, log: Log, folder: Path, may_be_absent: bool = False) -> None:
    """Write a table's history into a scratch folder, if the table is live or its file has `valid_from`.

    A live table that `may_be_absent` is empty if the data directory has nothing of it.
    """
    if history_file(folder, table).exists():
        return
    files = table_files(log.folder, table.name)
    is_dated_file = len(files) == 1 and is_dated(files[0], table)
    if is_dated_file and not log.timed:
        raise DataError(f"{files[0]} has `valid_from`, so it needs examples with a timestamp")
    if is_dated_file or isinstance(table, LiveTable):
        write_history(table, log.folder, history_file(folder, table), may_be_absent=may_be_absent)


def staged_tables(tables: Iterable[Table], folder: Path) -> "DatedTables":
    """Those of these tables that have a history in a scratch folder."""
    files = {table: history_file(folder, table) for table in tables}
    return DatedTables({table.name: TableHistory(table, file) for table, file in files.items() if file.exists()})


class DatedTables(CachedTables):
    """The source of tables that change, from their histories.

    A request gets the version of a row that it has logged, and otherwise the latest one from before its time.
    """

    def __init__(self, histories: Mapping[str, TableHistory]) -> None:
        self.histories = histories
        self.unmatched: dict[str, Key | None] = {}
        """A key that each table has lacked, or `None` once the table has had one that it was asked for."""
        self._versions = {name: lru_cache(_KEYS_KEPT)(history.versions) for name, history in histories.items()}
        self._indexes: dict[tuple[str, str], _DatedIndex] = {}
        super().__init__({name: history.columns for name, history in histories.items()})

    def resolve(self, queries: Sequence[Query], reader: TableReader) -> Sequence[Rows]:
        results = super().resolve(list(map(self._by_version, queries)), reader)
        reader.note_versions(queries, results)
        return results

    def fetch(self, wanted: WantedRows, deadline: float | None = None) -> FetchedRows:
        """The rows of some versions, by their ids."""
        return {name: list(map(self.histories[name].row, ids)) for name, ids in wanted.items()}

    def vector_search(self, table: str, column: str, reader: TableReader, request: int) -> Search:
        if (table, column) not in self._indexes:
            self._indexes[table, column] = _DatedIndex(self.histories[table], column)
        choose, versions_of = _chooser(reader.requests[request], table), self._versions[table]
        return partial(self._indexes[table, column].search, lambda key: choose(key, versions_of(key)))

    def _by_version(self, query: Query) -> Query:
        name, versions_of = query.table.name, self._versions[query.table.name]
        requests, owners = query.arguments.frame.requests, query.requests()
        versions = list(map(versions_of, query.keys))
        if any(getattr(request, "tables", None) for request in requests):
            choosers = picked([_chooser(request, name) for request in requests], owners)
            ids = list(map(call, choosers, query.keys, versions))
        else:
            times_ms = picked([_time_ms(request) for request in requests], owners)
            ids = list(map(_latest_before, versions, times_ms))
        if any(ids):
            self.unmatched[name] = None
        elif key := next(filter(None, query.keys), None):
            self.unmatched.setdefault(name, key)
        return replace(query, encoded=encode_keys(ids), _keys=ids)


class _DatedIndex:
    """An index of every vector that a table's rows have had."""

    def __init__(self, history: TableHistory, column: str) -> None:
        self._row_ids: dict[tuple[Key, bytes], set[str]] = defaultdict(set)
        """The versions in which each key had each vector."""
        for row_id, key, vector in history.versions_of_column(column):
            if vector is not None:
                self._row_ids[key, np.asarray(vector, np.float32).tobytes()].add(row_id)
        vectors = ((pair, np.frombuffer(pair[1], np.float32)) for pair in self._row_ids)
        self._index = VectorIndex.of(history.columns[column].size or 0, vectors)

    def search(self, version_of: Callable[[Key], str | None], vector: Array, count: int) -> list[str]:
        """The nearest keys, among the vectors of the versions that a request sees."""
        asked = count
        while True:
            found = self._index.search(vector, asked)
            keys = [pair[0] for pair in found if version_of(pair[0]) in self._row_ids[pair]]
            if len(keys) >= count or len(found) < asked or asked >= _DEEPEST_SEARCH * count:
                return keys[:count]
            asked *= 4


def _time_ms(request: Any) -> int:
    return request.timestamp or 2**62


def _latest_before(versions: Versions, time_ms: int) -> str | None:
    earlier = bisect_left(versions.times, time_ms)
    return versions.ids[earlier - 1] if earlier else None


def _chooser(request: Any, table: str) -> Callable[[Key | None, Versions], str | None]:
    """A function that gives the id of the version of a key that a request sees."""
    time_ms, reading = _time_ms(request), (getattr(request, "tables", None) or {}).get(table)
    read, unknown = ({*reading.versions} - {NO_VERSION}, set(reading.unknown)) if reading else (set(), set())

    def choose(key: Key | None, versions: Versions) -> str | None:
        if read and not read.isdisjoint(versions.numbers):
            # A number comes twice if the topic was made anew.
            found = [at for at, number in enumerate(versions.numbers) if number in read]
            return versions.ids[max((at for at in found if versions.times[at] <= time_ms), default=found[0])]
        return None if key in unknown else _latest_before(versions, time_ms)

    return choose
