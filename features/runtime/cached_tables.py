"""The base of the sources whose rows stay in a process's cache once they have been fetched."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from rankstream.features.candidates.vector_index import VectorIndex
from rankstream.features.columns.keys import Key
from rankstream.features.columns.layouts import Rows
from rankstream.features.columns.types import DataType
from rankstream.features.graph.tables import Query
from rankstream.features.runtime.key_index import NOT_HELD
from rankstream.features.runtime.row_cache import CachedRows, Row, RowCache
from rankstream.features.runtime.sources import Search, Sources, StoreAccess, TableReader, TableSource

WantedRows = Mapping[str, Sequence[Key]]
"""Some keys of each of several tables."""
FetchedRows = Mapping[str, Sequence[Row | None]]
"""The row of each of those keys. It is `None` only where the table has no such key."""

_ROWS_PER_WARMING = 100


class CachedTables(TableSource):
    """Some tables that are read through a row cache. Tables with the same `digest` and columns share their rows."""

    def __init__(
        self,
        columns: Mapping[str, Mapping[str, DataType]],
        cache: RowCache | None = None,
        digest: Callable[[str], str] = str,
    ) -> None:
        self.cache_keys = {name: (digest(name), tuple(of_table)) for name, of_table in columns.items()}
        self._columns, self._cache = columns, cache or RowCache()
        self._warmed: dict[str, CachedRows] = {}

    @abstractmethod
    def fetch(self, wanted: WantedRows, deadline: float | None = None) -> FetchedRows:
        """The rows that the cache lacks, in one round trip.

        A row that is lost raises `Unavailable`. A server that is waited for raises `Late` at `deadline`.
        """

    def as_sources(self) -> dict[str, TableSource]:
        """The `Sources` of its tables."""
        return dict.fromkeys(self._columns, self)

    def resolve(self, queries: Sequence[Query], reader: TableReader) -> Sequence[Rows]:
        results, missed_count = [], 0
        for query in queries:
            cached = self._young_rows(query.table.name)
            ids, absent = cached.index.find_encoded(query.encoded, query.size)
            results.append(Rows(ids, cached))
            missed_count += absent
            reader.access.stats.keys_asked += query.size
        if missed_count:
            self._complete(queries, results, reader.access)
        return results

    def update(self, table: str, rows: Mapping[Key, Row | None]) -> None:
        """Give new rows to those of these keys that are cached."""
        young, old = (generation.get(self.cache_keys[table]) for generation in (self._cache.young, self._cache.old))
        if young:
            keys = young.held(list(rows))
            young.add(keys, [rows[key] for key in keys])
        if old:
            keys = old.held(list(rows))
            old.add(keys, [None] * len(keys))  # The old generation hands on no key that it takes for unknown.
        self._cache.trim()

    def drop(self, table: str) -> None:
        """Forget all the cached rows of a table."""
        for generation in (self._cache.young, self._cache.old):
            generation.pop(self.cache_keys[table], None)

    def warm_from(self, serving: Sources) -> Iterator[None]:
        """Fetch the rows of changed tables that the `serving` sources have used lately, and yield after each step.

        It may run beside them, on another thread: the rows join the cache when they are first asked for.
        """
        room = self._cache.room_to_warm
        for name, cache_key in self.cache_keys.items():
            earlier = serving.get(name)
            if not isinstance(earlier, CachedTables) or earlier.cache_keys[name] == cache_key:
                continue
            if cache_key in self._cache.young:
                continue
            rows, used_keys = CachedRows(self._columns[name]), self._cache.used_keys(earlier.cache_keys[name])
            while rows.nbytes < room and (some := list(islice(used_keys, _ROWS_PER_WARMING))):
                keys = list(dict.fromkeys(some[position] for position in rows.lacking(some)))
                if keys:
                    rows.add(keys, self.fetch({name: keys})[name])
                yield
            self._warmed[name] = rows
            room -= rows.nbytes

    def _young_rows(self, table: str) -> CachedRows:
        rows = self._cache.young.get(self.cache_keys[table])
        if rows is None:
            rows = self._warmed.pop(table, None) or CachedRows(self._columns[table])
            self._cache.young[self.cache_keys[table]] = rows
        return rows

    def _complete(self, queries: Sequence[Query], results: Sequence[Rows], access: StoreAccess) -> None:
        """Fetch the rows that the cache lacked, and put their ids into the results."""
        tables = {query.table.name: self._young_rows(query.table.name) for query in queries}
        missed: dict[str, dict[Any, None]] = defaultdict(dict)
        for query, result in zip(queries, results, strict=True):
            positions = (result.ids == NOT_HELD).nonzero()[0].tolist()
            if positions:
                missed[query.table.name] |= dict.fromkeys(map(query.keys.__getitem__, positions))
        try:
            self._fill(tables, {name: list(keys) for name, keys in missed.items()}, access)
        except Exception:
            for query in queries:
                query.blame(tables[query.table.name].lacking(query.keys))
            raise
        for query, result in zip(queries, results, strict=True):
            result.ids, absent = tables[query.table.name].index.find_encoded(query.encoded, query.size)
            assert not absent
        self._cache.trim()

    def _fill(self, tables: Mapping[str, CachedRows], missed: WantedRows, access: StoreAccess) -> None:
        """Add the missed rows to the young generation, from the old one where that has them."""
        wanted = {}
        for name, keys in missed.items():
            old = self._cache.old.get(self.cache_keys[name])
            unknown = tables[name].adopt(old, keys) if old else keys
            if unknown:
                wanted[name] = unknown
        if not wanted:
            return
        access.stats.keys_missed += sum(map(len, wanted.values()))
        for name, rows in access.wait_for(self.fetch, wanted).items():
            try:
                tables[name].add(wanted[name], rows)
            except Exception:
                # Some of its columns may have grown and others not.
                self._cache.young.pop(self.cache_keys[name], None)
                raise


class LiteralTables(CachedTables):
    """Tables whose rows are given as dicts, by key. A table that is not given has no rows."""

    def __init__(
        self,
        columns: Mapping[str, Mapping[str, DataType]],
        rows: Mapping[str, Mapping[Key, Row | None]],
        cache: RowCache | None = None,
    ) -> None:
        super().__init__(columns, cache)
        self.rows = rows

    def fetch(self, wanted: WantedRows, deadline: float | None = None) -> FetchedRows:
        return {name: list(map(self.rows.get(name, {}).get, keys)) for name, keys in wanted.items()}

    def vector_search(self, table: str, column: str, reader: TableReader, request: int) -> Search:
        vectors = ((key, row and row[column]) for key, row in self.rows.get(table, {}).items())
        return VectorIndex.of(self._columns[table][column].size or 0, vectors).search
