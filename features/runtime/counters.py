"""The base of the sources of counters. A counter's row holds for one request, so it is never cached."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, filterfalse, pairwise, repeat
from typing import Any, NamedTuple

import numpy as np

from rankstream.features.columns.frame import Request
from rankstream.features.columns.keys import Key
from rankstream.features.columns.layouts import Column, Lists, Numbers, Objects, Rows, RowsById, concatenated
from rankstream.features.columns.types import Floats, Index
from rankstream.features.graph.counters import CounterRow, CounterTable
from rankstream.features.graph.tables import Query
from rankstream.features.runtime.sources import TableReader, TableSource

CounterKeys = Mapping[CounterTable, Sequence[tuple[Key, int]]]
"""Keys, each with the time at which its window ends."""


class _Unread(NamedTuple):
    """Some keys that one request needs of a counter, and the rows of that request, to which theirs will be added."""

    request: int
    keys: list[Key]
    rows: dict[Key, CounterRow]


class Counters(TableSource):
    """A source of counters. A logged request gets the rows that it read then. This base has had no event."""

    def read(self, wanted: CounterKeys, deadline: float | None = None) -> Sequence[Sequence[CounterRow]]:
        """The rows of all these keys, in the order asked. A server that is waited for raises `Late` at `deadline`."""
        return [[table.empty] * len(keys) for table, keys in wanted.items()]

    def why_stale(self, table: CounterTable, time_ms: int) -> str | None:
        """The reason that the rows that it read last may be wrong for a request of this time, if there is one."""
        return None

    def resolve(self, queries: Sequence[Query], reader: TableReader) -> Sequence[Rows]:
        unread: dict[CounterTable, list[_Unread]] = defaultdict(list)
        for query in queries:
            for missed in _missed_keys(query, reader):
                unread[_counter_of(query)].append(missed)
        if unread:
            self._read_into(unread, reader)
        return [_rows_of(query, reader) for query in queries]

    def _read_into(self, unread: Mapping[CounterTable, Sequence[_Unread]], reader: TableReader) -> None:
        times_ms = [request.timestamp or 0 for request in reader.requests]
        wanted = {
            table: concatenated(zip(missed.keys, repeat(times_ms[missed.request])) for missed in of_table)
            for table, of_table in unread.items()
        }
        for table, found in zip(wanted, reader.access.wait_for(self.read, wanted), strict=True):
            rows = iter(found)
            for missed in unread[table]:
                missed.rows.update(zip(missed.keys, rows, strict=False))
                reason = self.why_stale(table, times_ms[missed.request])
                if reason:
                    reader.stale[missed.request] = reason


def _counter_of(query: Query) -> CounterTable:
    assert isinstance(query.table, CounterTable)
    return query.table


def _keys_by_request(query: Query) -> Iterator[tuple[int, Sequence[Key | None]]]:
    owners = query.requests()
    starts = np.flatnonzero(np.diff(owners, prepend=-1)).tolist()
    return ((owners.item(start), query.keys[start:end]) for start, end in pairwise([*starts, len(owners)]))


def _missed_keys(query: Query, reader: TableReader) -> Iterator[_Unread]:
    """The keys of a query that its requests have neither read nor logged. The logged ones are recorded as read."""
    table = _counter_of(query)
    by_request = reader.counts.setdefault(table.id, [{} for _ in reader.requests])
    for request, keys in _keys_by_request(query):
        rows, logged = by_request[request], _logged_rows(reader.requests[request], table)
        new: dict[Any, CounterRow] = dict.fromkeys(filterfalse(rows.__contains__, keys), table.empty)
        new.pop(None, None)
        rows.update(new)
        for key in new.keys() & logged.keys():
            rows[key] = logged[key]
            del new[key]
        if new:
            yield _Unread(request, list(new), rows)


def _logged_rows(request: Request, table: CounterTable) -> Mapping[Key, CounterRow]:
    reading = (getattr(request, "counters", None) or {}).get(table.id)
    return dict(zip(reading.keys, reading.rows, strict=True)) if reading else {}


def _rows_of(query: Query, reader: TableReader) -> Rows:
    table = _counter_of(query)
    by_request: Any = reader.counts[table.id]
    rows = concatenated(map(by_request[request].get, keys) for request, keys in _keys_by_request(query))
    ids = np.arange(1, len(rows) + 1)
    if None in rows:
        has_key = np.array([row is not None for row in rows], bool)
        ids, rows = has_key.cumsum() * has_key, [row for row in rows if row is not None]
    if table.size:
        return Rows(ids, Snapshot(table.columns, Objects([None, *map(tuple, rows)])))
    cells = np.array([*[np.nan] * len(table.events), *chain.from_iterable(rows)])
    return Rows(ids, Snapshot(table.columns, cells.reshape(len(rows) + 1, len(table.events))))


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
