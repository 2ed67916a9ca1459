"""A bounded, columnar cache of table rows. A row never changes: a live table's key moves to a new one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice, repeat
from typing import Any, Protocol

import numpy as np

from rankstream.features.columns.keys import Key
from rankstream.features.columns.layouts import Buffer, Codes, Column, Lists, Numbers, Objects, Rows, RowsById
from rankstream.features.columns.storage import CountedVocabulary, storage_for
from rankstream.features.columns.types import DataType, Floats, Index
from rankstream.features.graph.tables import Query
from rankstream.features.runtime.key_index import NOT_HELD, KeyIndex

Row = Mapping[str, Any]

_ROWS_PER_WARMING = 100
_GENERATION = 0.35
"""Its share of the limit. Beside the two, arrays need room while they grow, and so do a new package's rows."""
_BOTH_AT_MOST = 0.85


class RowStore(Protocol):
    """A source of tables' rows."""

    def fetch(
        self, wanted: Mapping[str, Sequence[Key]], deadline: float | None = None
    ) -> Mapping[str, Sequence[Row | None]]:
        """The rows of several tables, in one round trip.

        A row is `None` only where the table has no such key: a lost row raises `Unavailable`. A store that has to be
        waited for raises `Late` at `deadline`, which is by `time.time`.
        """


class CachedRows(RowsById):
    """The rows of one table that are in memory. Rows are only ever added.

    A row's floats lie side by side, and so do its codes, so that reading a row costs few cache misses.
    """

    def __init__(self, columns: Mapping[str, DataType]) -> None:
        self._types = columns
        self._number_at = _positions(name for name, given in columns.items() if given.kind == "float")
        self._code_at = _positions(name for name, given in columns.items() if given.kind in ("str", "int"))
        self._numbers = Buffer(np.float64, len(self._number_at))
        self._codes = Buffer(np.intp, len(self._code_at))
        self._vocabularies = {name: CountedVocabulary() for name in self._code_at}
        self._others = {name: storage_for(given) for name, given in columns.items() if given.item or given.size}
        self.index = KeyIndex()
        self._places: dict[tuple[str, ...], Index] = {}
        self._mapped: dict[object, Buffer] = {}
        self.memo_bytes = 0
        self._append([None], {name: Objects([None]) for name in columns})

    @property
    def names(self) -> Iterable[str]:
        return self._types

    def take(self, name: str, ids: Index) -> Column:
        if name in self._number_at:
            return Numbers(self._numbers.data[:, self._number_at[name]][ids])
        if name in self._code_at:
            return Codes(self._codes.data[:, self._code_at[name]][ids], self._vocabularies[name])
        return self._others[name].whole().take(ids)

    def numbers(self, names: tuple[str, ...]) -> tuple[Floats, Index]:
        return self._numbers.data, self._places_of(names, self._number_at)

    def codes(self, names: tuple[str, ...]) -> tuple[Index, Index, int]:
        return self._codes.data, self._places_of(names, self._code_at), self._most_codes

    def mapped(self, names: tuple[str, ...], convert: Callable[[Sequence[Any]], Floats]) -> Floats:
        buffer = self._mapped.get((names, convert)) or self._mapped.setdefault(
            (names, convert), Buffer(np.float64, len(names))
        )
        if buffer.size < self._codes.size:
            codes = self._codes.data[buffer.size : self._codes.size]
            buffer.extend(
                np.column_stack([self._vocabularies[n].mapped(convert)[codes[:, self._code_at[n]]] for n in names])
            )
        return buffer.data

    def lists(self, name: str) -> Lists:
        return self._others[name].whole().lists()

    def _places_of(self, names: tuple[str, ...], positions: Mapping[str, int]) -> Index:
        if names not in self._places:
            self._places[names] = np.array([positions[name] for name in names])
        return self._places[names]

    def add(self, keys: Sequence[Key], rows: Sequence[Row | None]) -> None:
        """Keep these rows. A row that is `None` marks its key as unknown."""
        found = {key: row for key, row in zip(keys, rows, strict=True) if row is not None}
        self.index.add([key for key in keys if key not in found], repeat(0))
        self._append(list(found), {n: Objects([row[n] for row in found.values()]) for n in self._types})

    def lacking(self, keys: Sequence[Key | None]) -> list[int]:
        """The positions of the keys that were never fetched."""
        return list(np.flatnonzero(self.index.find(keys)[0] == NOT_HELD).tolist())

    def adopt(self, other: CachedRows, keys: Sequence[Key]) -> list[Key]:
        """Copy the rows that `other` has, and return the other keys."""
        ids, _ = other.index.find(keys)
        held = (ids > 0).nonzero()[0]
        if len(held):
            self._append([keys[row] for row in held.tolist()], {n: other.take(n, ids[held]) for n in self._types})
        return [keys[row] for row in (ids <= 0).nonzero()[0].tolist()]

    def _append(self, keys: Sequence[Key | None], columns: Mapping[str, Column]) -> None:
        numbers = [columns[name].floats() for name in self._number_at]
        codes = [vocabulary.encode(columns[name].objects()).codes for name, vocabulary in self._vocabularies.items()]
        for buffer, values in ((self._numbers, numbers), (self._codes, codes)):
            buffer.extend(np.array(values).reshape(len(values), len(keys)).T)
        for name, storage in self._others.items():
            storage.append(columns[name])
        self._most_codes = max(map(len, self._vocabularies.values()), default=0)
        self.index.add(keys, range(self._numbers.size - len(keys), self._numbers.size))

    @property
    def nbytes(self) -> int:
        """The memory that the rows take, with their keys and what is memoized on them."""
        return (
            self.index.nbytes
            + self.memo_bytes
            + sum(buffer.data.nbytes for buffer in (self._numbers, self._codes, *self._mapped.values()))
            + sum(vocabulary.nbytes for vocabulary in self._vocabularies.values())
            + sum(storage.nbytes() for storage in self._others.values())
        )


def _positions(names: Iterable[str]) -> dict[str, int]:
    return {name: position for position, name in enumerate(names)}


CacheKey = tuple[str, tuple[str, ...]]
"""A table's content hash, and the columns that are read."""


class RowCache:
    """One process's cached tables. Packages that share a table share its rows.

    Rows join the young generation. When that is full it becomes the old one, whose rows are copied back
    as they are asked for, and the one before goes. So nothing is tracked on a hit, and there is no long pause.
    """

    def __init__(self, limit_mb: float = 256) -> None:
        self._limit = limit_mb * 2**20
        self.young: dict[CacheKey, CachedRows] = {}
        self.old: dict[CacheKey, CachedRows] = {}

    @property
    def nbytes(self) -> int:
        """The memory that both generations take."""
        return sum(rows.nbytes for rows in (*self.young.values(), *self.old.values()))

    @property
    def room_to_warm(self) -> float:
        """The bytes that the next package's rows may take, until the swap frees the old ones."""
        return min(_GENERATION * self._limit * 0.9, self._limit - self.nbytes)

    def trim(self) -> None:
        """Start a new generation if the young one is full. Rows that a batch already holds stay valid."""
        size, old = (sum(rows.nbytes for rows in generation.values()) for generation in (self.young, self.old))
        # Until there is an old generation, the young one has the room of both.
        room = np.clip(_BOTH_AT_MOST - old / self._limit, 0.1, _GENERATION) if old else 2 * _GENERATION
        if size > room * self._limit:
            self.young, self.old = {}, self.young if size <= self._limit else {}

    def retain(self, keys: Iterable[CacheKey]) -> None:
        """Drop the rows of all other tables."""
        kept = set(keys)
        self.young, self.old = (
            {key: generation[key] for key in generation.keys() & kept} for generation in (self.young, self.old)
        )


class CachedTables:
    """The tables of one package, read through a row cache. Tables with the same `digest` share their rows."""

    def __init__(
        self,
        columns: Mapping[str, Mapping[str, DataType]],
        cache: RowCache | None = None,
        digest: Callable[[str], str] = str,
    ) -> None:
        self._columns = columns
        self._cache = cache or RowCache()
        self._warmed: dict[str, CachedRows] = {}
        self.cache_keys = {name: (digest(name), tuple(columns[name])) for name in columns}

    def resolve(self, queries: Sequence[Query], store: RowStore) -> Sequence[Rows]:
        """The rows for these queries. Those that are not cached are fetched together."""
        results, is_missed = [], False
        for query in queries:
            rows = self._cache.young.get(self.cache_keys[query.table.name]) or self._rows(query.table.name)
            ids, absent = rows.index.find_encoded(query.encoded, query.size)
            results.append(Rows(ids, rows))
            is_missed |= absent > 0
        if is_missed:
            self._complete(queries, results, store)
        return results

    def _complete(self, queries: Sequence[Query], results: Sequence[Rows], store: RowStore) -> None:
        """Fetch the rows that the cache lacked, and put their ids into the results."""
        tables, missed = {query.table.name: self._rows(query.table.name) for query in queries}, dict[str, list[Any]]()
        for query, result in zip(queries, results, strict=True):
            if lacking := (result.ids == NOT_HELD).nonzero()[0].tolist():
                missed.setdefault(query.table.name, []).extend(map(query.keys.__getitem__, lacking))
        try:
            self._fill(missed, tables, store)
        except Exception:
            for query in queries:
                query.blame(tables[query.table.name].lacking(query.keys))
            raise
        for query, result in zip(queries, results, strict=True):
            result.ids, absent = tables[query.table.name].index.find_encoded(query.encoded, query.size)
            assert not absent
        self._cache.trim()

    def update(self, table: str, rows: Mapping[Key, Row | None]) -> None:
        """Give new rows to those of these keys that are cached."""
        keys = list(rows)
        for generation in (self._cache.young, self._cache.old):
            cached = generation.get(self.cache_keys[table])
            if cached and (held := [keys[at] for at in (cached.index.find(keys)[0] != NOT_HELD).nonzero()[0].tolist()]):
                # The old generation hands on no key that it takes for unknown.
                cached.add(held, [rows[key] if generation is self._cache.young else None for key in held])
        self._cache.trim()

    def drop(self, table: str) -> None:
        """Forget all the cached rows of a table."""
        for generation in (self._cache.young, self._cache.old):
            generation.pop(self.cache_keys[table], None)

    def warm_from(self, serving: CachedTables, store: RowStore) -> Iterator[None]:
        """Fetch the changed tables' rows that `serving` has used lately, yielding after each small step.

        It may run beside `serving`, on another thread: the rows join the cache when they are first asked for.
        """
        cache, room = self._cache, self._cache.room_to_warm
        for name, key in self.cache_keys.items():
            if (before := serving.cache_keys.get(name, key)) != key and key not in cache.young:
                generations = filter(None, (cache.young.get(before), cache.old.get(before)))
                rows, used = CachedRows(self._columns[name]), chain(*(held.index.keys() for held in generations))
                while rows.nbytes < room and (keys := list(islice(used, _ROWS_PER_WARMING))):
                    if keys := list({keys[position]: None for position in rows.lacking(keys)}):
                        rows.add(keys, store.fetch({name: keys})[name])
                    yield
                self._warmed[name] = rows
                room -= rows.nbytes

    def _rows(self, table: str) -> CachedRows:
        rows = self._cache.young.get(self.cache_keys[table])
        if rows is None:
            rows = self._warmed.pop(table, None) or CachedRows(self._columns[table])
            self._cache.young[self.cache_keys[table]] = rows
        return rows

    def _fill(self, missed: Mapping[str, Sequence[Any]], tables: Mapping[str, CachedRows], store: RowStore) -> None:
        wanted = {}
        for name, repeated in missed.items():
            keys = list(dict.fromkeys(repeated))
            if old := self._cache.old.get(self.cache_keys[name]):
                keys = tables[name].adopt(old, keys)
            if keys:
                wanted[name] = keys
        for name, rows in store.fetch(wanted).items() if wanted else ():
            try:
                tables[name].add(wanted[name], rows)
            except Exception:
                # Some of its columns may have grown and others not.
                self._cache.young.pop(self.cache_keys[name], None)
                raise
