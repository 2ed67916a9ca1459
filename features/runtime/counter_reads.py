"""The rows that one batch has read of a counter. Each holds for one request."""

from collections.abc import Callable, Iterable, Sequence
from itertools import count, filterfalse, islice, pairwise
from typing import Any

import numpy as np

from rankstream.features.columns.frame import Request
from rankstream.features.columns.keys import Key
from rankstream.features.columns.layouts import Column, Lists, Numbers, Objects, Rows, RowsById
from rankstream.features.columns.types import Floats, Index
from rankstream.features.graph.counters import CounterRow, CounterTable, Reading
from rankstream.features.graph.tables import Query

CounterRows = Sequence[CounterRow] | Floats
"""Some rows of a counter. Counts may be a matrix."""


class CounterReads:
    """The record of one batch's reads of one counter. A request reads a key once, or has its row from the log."""

    def __init__(self, table: CounterTable, requests: Sequence[Request]) -> None:
        self.table, self._requests = table, requests
        self._ids: list[dict[Any, int]] = [{None: 0} for _ in requests]
        """The id of the row of each key that each request has asked for."""
        self._next_id = 1
        self._rows: Any = [None] if table.gives_lists else np.full((1, len(table.events)), np.nan)
        self._logged_rows: dict[int, CounterRow] = {}
        self.unread_keys: list[Key] = []
        """The keys whose rows `complete` must be given."""
        self.unread_counts: list[tuple[int, int]] = []
        """The requests that have asked for those keys, in their order, each with its number of them."""

    def ask(self, query: Query) -> Index:
        """The id of the row that each key of a query has, once the reads are complete."""
        ids = np.empty(query.size, np.intp)
        for request, start, end in _runs(query, len(self._requests)):
            keys, known, first_id = query.keys[start:end], self._ids[request], self._next_id
            known_count = len(known)
            known.update(zip(filterfalse(known.__contains__, keys), count(first_id)))  # A repeat is known by its turn.
            new_keys = list(islice(known, known_count, None))
            self._next_id += len(new_keys)
            self._note_unread(request, new_keys)
            are_all_new = len(new_keys) == len(keys)
            ids[start:end] = np.arange(first_id, self._next_id) if are_all_new else list(map(known.__getitem__, keys))
        return ids

    def _note_unread(self, request: int, keys: Sequence[Key]) -> None:
        reading = (getattr(self._requests[request], "counters", None) or {}).get(self.table.id)
        unread = keys
        if reading:
            logged = dict(zip(reading.keys, reading.rows, strict=True))
            self._logged_rows |= {self._ids[request][key]: logged[key] for key in logged.keys() & keys}
            unread = list(filterfalse(logged.__contains__, keys))
        if unread:
            self.unread_keys += unread
            self.unread_counts.append((request, len(unread)))

    def complete(self, rows: CounterRows) -> None:
        """Take the rows of the `unread_keys`."""
        if self._logged_rows:
            read, logged = iter(rows), self._logged_rows
            rows = [logged[row] if row in logged else next(read) for row in range(len(self._rows), self._next_id)]
        if self.table.gives_lists:
            self._rows += map(tuple, rows)
        elif len(rows):
            self._rows = np.concatenate([self._rows, rows])
        self._logged_rows, self.unread_keys, self.unread_counts = {}, [], []

    def abandon(self) -> None:
        """Forget the keys whose rows could not be read."""
        self._next_id = len(self._rows)
        self._ids = [{key: row for key, row in known.items() if row < self._next_id} for known in self._ids]
        self._logged_rows, self.unread_keys, self.unread_counts = {}, [], []

    def rows(self, ids: Index) -> Rows:
        """The rows with these ids."""
        return Rows(ids, Snapshot(self.table.columns, Objects(self._rows) if self.table.gives_lists else self._rows))

    def reading(self, request: int) -> Reading:
        """What one request has read."""
        (_, *keys), (_, *ids) = self._ids[request], self._ids[request].values()
        if self.table.gives_lists:
            return Reading(keys, [list(self._rows[row]) for row in ids])
        is_one_run = ids and ids[-1] - ids[0] + 1 == len(ids)
        counts = self._rows[ids[0] : ids[-1] + 1] if is_one_run else self._rows[ids]
        return Reading(keys, (counts if self.table.half_life_ms else counts.astype(np.int64)).tolist())


def _runs(query: Query, request_count: int) -> list[tuple[int, int, int]]:
    """Each run of a query's keys that one request asks for: the request, the start and the end."""
    if request_count == 1:
        return [(0, 0, query.size)]
    owners = query.requests()
    starts = np.flatnonzero(np.diff(owners, prepend=-1)).tolist()
    return [(owners.item(start), start, end) for start, end in pairwise([*starts, len(owners)])]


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
