"""The reading of counters for one batch. A counter's row holds for one request, so it is never cached."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, filterfalse, pairwise, repeat, starmap
from typing import Any, Protocol

import numpy as np

from rankstream.features.columns.frame import Request
from rankstream.features.columns.keys import Key
from rankstream.features.columns.layouts import Column, Lists, Numbers, Objects, Rows, RowsById, concatenated
from rankstream.features.columns.types import Floats, Index
from rankstream.features.graph.counters import CounterRow, CounterTable, Reading
from rankstream.features.graph.tables import Lookups, Query

CounterKeys = Mapping[CounterTable, Sequence[tuple[Key, int]]]
"""Keys, each with the time at which its window ends."""


_Run = tuple[int, Sequence[Key | None]]
"""A request's position in the batch, and some keys that it asks for."""


class CounterStore(Protocol):
    """A source of counters' rows."""

    def read(self, wanted: CounterKeys, deadline: float | None = None) -> Sequence[Sequence[CounterRow]]:
        """The rows of all these keys, in the order asked. It raises `Late` at `deadline`, which is by `time.time`."""

    def why_stale(self, table: CounterTable, time_ms: int) -> str | None:
        """The reason that the rows that it read last may be wrong for a request of this time, if there is one."""
        return None


class CounterLookups(Lookups):
    """One batch's lookups, with counters.

    A logged request gets the rows that it read then, and with no `counters` all other rows are empty.
    """

    def __init__(self, fixed: Lookups, counters: CounterStore | None, requests: Sequence[Request]) -> None:
        self.stale: dict[int, str] = {}
        """The reason that what a request has read may be out of date, by the request's position."""
        self._fixed, self._counters, self._requests = fixed, counters, requests
        self._read: list[dict[str, dict[Any, Any]]] = [{} for _ in requests]

    def readings(self, request: int) -> dict[str, Reading]:
        """The rows that one request has read, by counter."""
        return {name: Reading(list(rows), list(rows.values())) for name, rows in self._read[request].items()}

    def resolve(self, queries: Sequence[Query]) -> Sequence[Rows]:
        counted = [(query.table, list(_runs(query))) for query in queries if isinstance(query.table, CounterTable)]
        fixed = iter(self._fixed.resolve([query for query in queries if not isinstance(query.table, CounterTable)]))
        self._fetch(counted)
        results = starmap(self._rows, counted)
        return [next(results if isinstance(query.table, CounterTable) else fixed) for query in queries]

    def _fetch(self, counted: Sequence[tuple[CounterTable, list[_Run]]]) -> None:
        wanted: dict[CounterTable, list[tuple[Key, int]]] = defaultdict(list)
        targets: dict[CounterTable, list[tuple[int, dict[Key, Any], list[Key]]]] = defaultdict(list)
        for table, runs in counted:
            for owner, keys in runs:
                seen, request = self._read[owner].setdefault(table.id, {}), self._requests[owner]
                blank = dict.fromkeys(filterfalse(seen.__contains__, keys) if seen else keys, table.empty)
                blank.pop(None, None)
                seen.update(blank)
                new: list[Any] = list(blank)
                if logged := _logged(request, table):
                    seen.update({key: logged[key] for key in new if key in logged})
                    new = [key for key in new if key not in logged]
                if new:
                    wanted[table] += zip(new, repeat(request.timestamp or 0))
                    targets[table].append((owner, seen, new))
        if self._counters and wanted:
            for table, rows in zip(wanted, map(iter, self._counters.read(wanted)), strict=True):
                for owner, seen, new in targets[table]:
                    seen.update(zip(new, rows, strict=False))
                    reason = self._counters.why_stale(table, self._requests[owner].timestamp or 0)
                    if reason:
                        self.stale[owner] = reason

    def _rows(self, table: CounterTable, runs: list[_Run]) -> Rows:
        rows = concatenated(map(self._read[owner][table.id].get, keys) for owner, keys in runs)
        ids = np.arange(1, len(rows) + 1)
        if None in rows:
            known = np.array([row is not None for row in rows], bool)
            ids, rows = known.cumsum() * known, [row for row in rows if row is not None]
        if table.size:
            return Rows(ids, Snapshot(table.columns, Objects([None, *map(tuple, rows)])))
        cells = np.array([*[np.nan] * len(table.events), *chain.from_iterable(rows)])
        return Rows(ids, Snapshot(table.columns, cells.reshape(len(rows) + 1, len(table.events))))


def _runs(query: Query) -> Iterator[_Run]:
    owners = query.requests()
    starts = np.flatnonzero(np.diff(owners, prepend=-1)).tolist()
    return ((owners.item(start), query.keys[start:end]) for start, end in pairwise([*starts, len(owners)]))


def _logged(request: Request, table: CounterTable) -> Mapping[Key, CounterRow]:
    reading = (getattr(request, "counters", None) or {}).get(table.id)
    return dict(zip(reading.keys, reading.rows, strict=True)) if reading else {}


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
