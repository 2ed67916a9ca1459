"""The rows that one batch has read of a counter. Each holds for one request."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from rankstream.features.columns.frame import Request
from rankstream.features.columns.keys import Key, number_keys
from rankstream.features.columns.layouts import (
    Column,
    Lists,
    Numbers,
    Objects,
    Rows,
    RowsById,
    concatenated,
    object_array,
    picked,
)
from rankstream.features.columns.types import Array, Floats, Index
from rankstream.features.graph.counters import CounterRow, CounterTable, Reading
from rankstream.features.graph.tables import Query
from rankstream.features.kernels import Integers, Out, kernel

CounterRows = Sequence[CounterRow] | Floats
"""Some rows of a counter. Counts may be a matrix."""
WriteCounts = Callable[[Array], Any]
"""A function that turns a matrix of counts into the `rows` of a `Reading`."""

_NO_PLACE = np.zeros(1, np.intp)
"""The code and the request of place 0."""


class KeysAt(NamedTuple):
    """Some rows of a counter that are wanted. Each has a key, and a time at which its window ends."""

    keys: Sequence[Key]
    """The keys, each once."""
    key_numbers: Index
    """The position in `keys` of each row's key."""
    times_ms: Index

    def each_key(self) -> Sequence[Key]:
        """The key of each row."""
        return picked(self.keys, self.key_numbers)


class CounterReads:
    """One batch's reads of one counter: some new queries, after the `earlier` reads, which it leaves as they are.

    A request reads a key once, or has its row from the log. The keys of all the queries stand end to end, each in a
    place. A row's id is the place at which its request first has its key. Place 0 has the missing key.
    """

    _keys: list[Key | None]
    """The key in each place."""
    _encoded_keys: list[bytes]
    """The same keys in the form of `encode_keys`, in parts."""
    _owners: Index
    """The request of each place."""
    _codes: Index
    """The first place of each place's key, in whichever request."""
    _ids: Index
    """The row id of each place."""
    _rows: Array
    """The row of each id."""

    def __init__(
        self, table: CounterTable, requests: Sequence[Request], queries: Sequence[Query], earlier: CounterReads | None
    ) -> None:
        self.table, self._requests = table, requests
        self._first_new = len(earlier._keys) if earlier else 1
        self._gather_keys(queries, earlier)
        self._ids, self._ids_by_request = _row_ids(self._codes, self._owners)
        self._unread_ids = self._ids_by_request
        self._rows = _missing_rows(table, len(self._keys))
        if earlier:
            self._rows[: self._first_new] = earlier._rows
            self._unread_ids = self._unread_ids[self._unread_ids >= self._first_new]
        if any(getattr(request, "counters", None) for request in requests):
            self._take_logged_rows()
        self.unread_owners: Index = self._owners.take(self._unread_ids)
        """The request of each row that must be read."""

    def wanted(self) -> KeysAt:
        """The rows that `complete` must be given."""
        times_ms = np.array([request.timestamp or 0 for request in self._requests], np.int64)
        places, key_numbers = self._unread_ids, np.arange(len(self._unread_ids))
        if len(self._requests) > 1:  # Several may want one key.
            places, key_numbers = np.unique(self._codes.take(self._unread_ids), return_inverse=True)
        keys: list[Any] = picked(self._keys, places)
        return KeysAt(keys, key_numbers, times_ms.take(self.unread_owners))

    def complete(self, rows: CounterRows) -> None:
        """Take the rows that were `wanted`."""
        self._set_rows(self._unread_ids, rows)

    def results(self, queries: Sequence[Query]) -> dict[Query, Rows]:
        """The rows for each of the queries that it was made with."""
        cells = Objects(self._rows.tolist()) if self.table.gives_lists else self._rows
        snapshot, results, start = Snapshot(self.table.columns, cells), {}, self._first_new
        for query in queries:
            results[query] = Rows(self._ids[start : start + query.size], snapshot)
            start += query.size
        return results

    def reading(self, request: int, write_counts: WriteCounts) -> Reading:
        """What one request has read."""
        ids = self._ids_by_request[self._request_bounds[request] : self._request_bounds[request + 1]]
        keys: list[Any] = picked(self._keys, ids)
        rows = self._rows.take(ids, 0)
        if self.table.gives_lists:
            return Reading(keys, list(map(list, rows)))
        counts = rows if self.table.half_life_ms else rows.astype(np.int64)
        return Reading(keys, write_counts(counts))

    @cached_property
    def _request_bounds(self) -> list[int]:
        """The bounds of each request's part of `_ids_by_request`."""
        owners = self._owners.take(self._ids_by_request)
        bounds: list[int] = owners.searchsorted(np.arange(len(self._requests) + 1)).tolist()
        return bounds

    def _gather_keys(self, queries: Sequence[Query], earlier: CounterReads | None) -> None:
        """It keeps no query, since one refers to its frame, which refers to the batch's reader, and so to this."""
        keys: list[Key | None] = earlier._keys if earlier else [None]
        encoded_keys = earlier._encoded_keys if earlier else []
        owners = earlier._owners if earlier else _NO_PLACE
        self._keys = concatenated([keys, *(query.keys for query in queries)])
        self._encoded_keys = encoded_keys + [query.encoded for query in queries if query.size]
        self._owners = np.concatenate([owners, *(query.requests() for query in queries)])
        codes = number_keys(b"\0".join(self._encoded_keys), len(self._keys) - 1)
        self._codes = np.concatenate([_NO_PLACE, codes])

    def _take_logged_rows(self) -> None:
        logged = [_logged_rows(request, self.table) for request in self._requests]
        owners = self._owners.take(self._unread_ids)
        keys = picked(self._keys, self._unread_ids)
        rows = [logged[owner].get(key) for owner, key in zip(owners.tolist(), keys, strict=True)]
        is_logged = np.array([row is not None for row in rows], bool)
        self._set_rows(self._unread_ids[is_logged], [row for row in rows if row is not None])
        self._unread_ids = self._unread_ids[~is_logged]

    def _set_rows(self, ids: Index, rows: CounterRows) -> None:
        if len(ids):
            self._rows[ids] = object_array(list(map(tuple, rows))) if self.table.gives_lists else rows


def _missing_rows(table: CounterTable, count: int) -> Array:
    return np.empty(count, object) if table.gives_lists else np.full((count, len(table.events)), np.nan)


def _logged_rows(request: Request, table: CounterTable) -> dict[Any, CounterRow]:
    """The rows that an example has read when it was served, by key."""
    reading = (getattr(request, "counters", None) or {}).get(table.id)
    return dict(zip(reading.keys, reading.rows, strict=True)) if reading else {}


def _row_ids(codes: Index, owners: Index) -> tuple[Index, Index]:
    """The row id of each place, and the distinct ids other than 0, request by request."""
    ids, distinct = np.empty(len(codes), np.intp), np.empty(len(codes), np.intp)
    count = _identify(codes, owners, owners.argsort(kind="stable"), ids, distinct)
    return ids, distinct[:count]


@kernel
def _identify(codes: Integers, owners: Integers, order: Integers, ids: Out[Integers], distinct: Out[Integers]) -> int:
    """`order` lists the places request by request. It returns the number of distinct ids."""
    latest_ids, count = np.zeros(len(codes), np.int64), 0
    for place in order:
        code = codes[place]
        is_repeat = latest_ids[code] and owners[latest_ids[code]] == owners[place]
        if code and not is_repeat:
            latest_ids[code] = place
            distinct[count] = place
            count += 1
        ids[place] = latest_ids[code]
    return count


class Snapshot(RowsById):
    """Rows of numbers, or of one list of actions, that hold for one batch. The first is that of an unknown key."""

    memo_bytes = 0

    def __init__(self, names: Iterable[str], cells: Floats | Objects) -> None:
        self._names, self._cells = list(names), cells

    @property
    def names(self) -> Iterable[str]:
        return self._names

    def take(self, name: str, ids: Index) -> Column:
        if isinstance(self._cells, Objects):
            return self._cells.take(ids)
        return Numbers(self._cells[ids, self._names.index(name)])

    def numbers(self, names: tuple[str, ...]) -> tuple[Floats, Index]:
        return np.ascontiguousarray(self._cells, np.float64), np.array(list(map(self._names.index, names)))

    def codes(self, names: tuple[str, ...]) -> tuple[Index, Index, int]:
        raise AssertionError("a snapshot has no coded column")

    def mapped(self, names: tuple[str, ...], convert: Callable[[Sequence[Any]], Floats]) -> Floats:
        raise AssertionError("a snapshot has no coded column")

    def lists(self, name: str) -> Lists:
        raise AssertionError("a snapshot has no coded column")
