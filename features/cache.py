"""A bounded, columnar cache of table rows. A table never changes, so it is never stale."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping, Sequence
from itertools import repeat
from typing import Any, Protocol

import numpy as np

from rankstream.features.columns import Buffer, Column, Objects, Rows
from rankstream.features.datatypes import DataType, Index
from rankstream.features.storage import storage_for
from rankstream.features.tables import Key, Query

Row = Mapping[str, Any]

_BYTES_PER_KEY = 100
"""What the index spends on a key beside the key itself."""


class RowSource(Protocol):
    def fetch(self, wanted: Mapping[str, Sequence[Key]]) -> Mapping[str, Sequence[Row | None]]:
        """The rows of several tables in one round trip. `None` only where the table has no such key."""


class CachedRows:
    """The rows of one table that are in memory. Slots are only ever added."""

    def __init__(self, columns: Mapping[str, DataType]) -> None:
        self._types = columns
        self._columns = {name: storage_for(column_type) for name, column_type in columns.items()}
        self._slots: dict[Key | None, int] = {}
        self._keys: list[Key | None] = []
        self._last_used = Buffer(np.int64)
        self._key_bytes = 0
        self.nbytes = 0
        self._append([None], {name: Objects([None]) for name in columns})

    @property
    def names(self) -> Iterable[str]:
        return self._columns

    def take(self, name: str, slots: Index) -> Column:
        return self._columns[name].take(slots)

    def find(self, keys: Sequence[Key | None]) -> Index:
        """Each key's slot, or -1 where it was never fetched."""
        return np.fromiter(map(self._slots.get, keys, repeat(-1)), np.intp, len(keys))

    def touch(self, slots: Index, tick: int) -> None:
        self._last_used.data[slots] = tick

    def add(self, keys: Sequence[Key], rows: Sequence[Row | None]) -> None:
        found = {key: row for key, row in zip(keys, rows, strict=True) if row is not None}
        unknown = [key for key in keys if key not in found]
        self._slots.update(dict.fromkeys(unknown, 0))
        self._key_bytes += _key_bytes(unknown)
        self._append(list(found), {n: Objects([row[n] for row in found.values()]) for n in self._columns})

    def recent_half(self) -> CachedRows:
        """A new cache with the more recently used half of the rows, and none of the unknown keys."""
        last_used = self._last_used.data[1 : len(self._keys)]
        kept = 1 + np.argsort(-last_used, kind="stable")[: len(last_used) // 2]
        smaller = CachedRows(self._types)
        keys = [self._keys[slot] for slot in kept.tolist()]
        smaller._append(keys, {name: self.take(name, kept) for name in self._columns})
        smaller._last_used.data[1 : 1 + len(kept)] = self._last_used.data[kept]
        return smaller

    def _append(self, keys: Sequence[Key | None], columns: Mapping[str, Column]) -> None:
        for name, storage in self._columns.items():
            storage.append(columns[name])
        self._slots.update(zip(keys, range(len(self._keys), len(self._keys) + len(keys)), strict=True))
        self._keys.extend(keys)
        self._last_used.extend(np.zeros(len(keys), np.int64))
        self._key_bytes += _key_bytes(keys)
        self.nbytes = self._key_bytes + sum(storage.nbytes() for storage in self._columns.values())


def _key_bytes(keys: Sequence[Key | None]) -> int:
    parts = (part for key in keys if type(key) is tuple for part in key)
    return _BYTES_PER_KEY * len(keys) + sum(map(sys.getsizeof, keys)) + sum(map(sys.getsizeof, parts))


CacheKey = tuple[str, tuple[str, ...]]
"""A table's content hash, and the columns that are read."""


class RowCache:
    """One process's cached tables. Packages that share a table share its rows."""

    def __init__(self, limit_mb: float = 256) -> None:
        self._limit = limit_mb * 2**20
        self.tables: dict[CacheKey, CachedRows] = {}
        self.tick = 0

    @property
    def nbytes(self) -> int:
        return sum(rows.nbytes for rows in self.tables.values())

    def trim(self) -> None:
        """Halve the largest table until all fit. Rows that a batch already holds stay valid."""
        while self.nbytes > self._limit:
            key, rows = max(self.tables.items(), key=lambda item: item[1].nbytes)
            smaller = self.tables[key] = rows.recent_half()
            if smaller.nbytes >= rows.nbytes:
                return

    def retain(self, keys: Iterable[CacheKey]) -> None:
        self.tables = {key: self.tables[key] for key in keys if key in self.tables}


class CachedLookups:
    """Answers from the cache, and fetches all of a level's misses together."""

    def __init__(
        self,
        source: RowSource,
        columns: Mapping[str, Mapping[str, DataType]],
        digests: Mapping[str, str],
        cache: RowCache,
    ) -> None:
        self._source = source
        self._columns = columns
        self._cache = cache
        self.cache_keys = {name: (digests[name], tuple(columns[name])) for name in columns}

    def resolve(self, queries: Sequence[Query]) -> Sequence[Rows]:
        tables = {query.table.name: self._rows(query.table.name) for query in queries}
        found = [tables[query.table.name].find(query.keys) for query in queries]
        misses = [(slots < 0).nonzero()[0].tolist() for slots in found]
        if any(misses):
            self._fetch(queries, misses, tables)
            for query, slots, missed in zip(queries, found, misses, strict=True):
                slots[missed] = tables[query.table.name].find([query.keys[row] for row in missed])
        self._cache.tick += 1
        for query, slots in zip(queries, found, strict=True):
            tables[query.table.name].touch(slots, self._cache.tick)
        if any(misses):
            self._cache.trim()
        return [Rows(slots, tables[query.table.name]) for query, slots in zip(queries, found, strict=True)]

    def _rows(self, table: str) -> CachedRows:
        rows = self._cache.tables.get(self.cache_keys[table])
        if rows is None:
            rows = self._cache.tables[self.cache_keys[table]] = CachedRows(self._columns[table])
        return rows

    def _fetch(
        self, queries: Sequence[Query], misses: Sequence[Sequence[int]], tables: Mapping[str, CachedRows]
    ) -> None:
        unique: dict[str, dict[Any, None]] = {}
        for query, missed in zip(queries, misses, strict=True):
            if missed:
                unique.setdefault(query.table.name, {}).update(dict.fromkeys(query.keys[i] for i in missed))
        wanted = {name: list(keys) for name, keys in unique.items()}
        for name, rows in self._source.fetch(wanted).items():
            try:
                tables[name].add(wanted[name], rows)
            except Exception:
                # Some of its columns may have grown and others not.
                self._cache.tables.pop(self.cache_keys[name], None)
                raise
