"""A bounded, columnar cache of table rows. A row never changes: a live table's key moves to a new one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, repeat
from typing import Any

import numpy as np

from rankstream.features.columns.keys import Key
from rankstream.features.columns.layouts import Buffer, Codes, Column, Lists, Numbers, Objects, RowsById
from rankstream.features.columns.storage import CountedVocabulary, storage_for
from rankstream.features.columns.types import DataType, Floats, Index
from rankstream.features.compiler.blocks import gather
from rankstream.features.kernels import IntegerMatrix, Integers, Out, kernel
from rankstream.features.runtime.key_index import NOT_HELD, KeyIndex

Row = Mapping[str, Any]

_GENERATION = 0.35
"""The fraction of the cache limit that one generation may use. Growing arrays and a new package need the rest."""
_BOTH_AT_MOST = 0.85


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
            values = np.empty(len(ids))
            gather(*self.numbers((name,)), ids, values)
            return Numbers(values)
        if name in self._code_at:
            codes = np.empty(len(ids), np.intp)
            _gather_codes(self._codes.data, self._code_at[name], ids, codes)
            return Codes(codes, self._vocabularies[name])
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
        if found:
            self._append(list(found), {n: Objects([row[n] for row in found.values()]) for n in self._types})

    def lacking(self, keys: Sequence[Key | None]) -> list[int]:
        """The positions of the keys that were never fetched."""
        ids, _ = self.index.find(keys)
        return list(np.flatnonzero(ids == NOT_HELD).tolist())

    def held(self, keys: Sequence[Key]) -> list[Key]:
        """Those of these keys that have been fetched."""
        ids, _ = self.index.find(keys)
        return [keys[position] for position in np.flatnonzero(ids != NOT_HELD).tolist()]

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


@kernel
def _gather_codes(cells: IntegerMatrix, place: int, ids: Integers, codes: Out[Integers]) -> None:
    for row in range(len(ids)):
        codes[row] = cells[np.uint64(ids[row]), np.uint64(place)]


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
        young_share = sum(rows.nbytes for rows in self.young.values()) / self._limit
        old_share = sum(rows.nbytes for rows in self.old.values()) / self._limit
        # Until there is an old generation, the young one has the room of both.
        room = min(max(_BOTH_AT_MOST - old_share, 0.1), _GENERATION) if old_share else 2 * _GENERATION
        if young_share > room:
            self.old = self.young if young_share <= 1 else {}
            self.young = {}

    def used_keys(self, table: CacheKey) -> Iterator[Key]:
        """The keys of a table's cached rows, the young generation's first."""
        generations = filter(None, (self.young.get(table), self.old.get(table)))
        return chain(*(rows.index.keys() for rows in generations))

    def retain(self, keys: Iterable[CacheKey]) -> None:
        """Drop the rows of all other tables."""
        kept = set(keys)
        self.young, self.old = (
            {key: generation[key] for key in generation.keys() & kept} for generation in (self.young, self.old)
        )
