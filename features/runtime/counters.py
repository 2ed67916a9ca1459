"""The reading of counters for one batch. A counter's row holds for one request, so it is never cached."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from rankstream.features.columns.frame import Request
from rankstream.features.columns.keys import Key
from rankstream.features.columns.layouts import Column, Lists, Numbers, Objects, Rows, RowsById
from rankstream.features.columns.types import Floats, Index
from rankstream.features.graph.counters import CounterRow, CounterTable, Reading
from rankstream.features.graph.tables import Lookups, Query

CounterKeys = Mapping[CounterTable, Sequence[tuple[Key, int]]]
"""Keys, each with the time at which its window ends."""


class CounterStore(Protocol):
    """A source of counters' rows."""

    def read(self, wanted: CounterKeys, deadline: float | None = None) -> Sequence[Sequence[CounterRow]]:
        """The rows of all these keys, in the order asked. It raises `Late` at `deadline`, which is by `time.time`."""


class CounterLookups(Lookups):
    """One batch's lookups, with counters.

    A logged request gets the rows that it read then, and with no `counters` all other rows are empty.
    """

    def __init__(self, fixed: Lookups, counters: CounterStore | None, requests: Sequence[Request]) -> None:
        self._fixed, self._counters, self._requests = fixed, counters, requests
        self._read: list[dict[str, dict[Any, Any]]] = [{} for _ in requests]

    def readings(self, request: int) -> dict[str, Reading]:
        """The rows that one request has read, by counter."""
        return {name: Reading(list(rows), list(rows.values())) for name, rows in self._read[request].items()}

    def resolve(self, queries: Sequence[Query]) -> Sequence[Rows]:
        live = [(q.table, q.keys, q.requests().tolist()) for q in queries if isinstance(q.table, CounterTable)]
        fixed = iter(self._fixed.resolve([query for query in queries if not isinstance(query.table, CounterTable)]))
        self._fetch(live)
        results = (self._rows(*query) for query in live)
        return [next(results if isinstance(query.table, CounterTable) else fixed) for query in queries]

    def _fetch(self, live: Sequence[tuple[CounterTable, Sequence[Key | None], list[int]]]) -> None:
        wanted: dict[CounterTable, list[tuple[Key, int]]] = {}
        targets: dict[CounterTable, list[dict[Key, Any]]] = {}
        for table, keys, owners in live:
            seen = [read.setdefault(table.id, {}) for read in self._read]
            logged = [_logged(request, table) for request in self._requests]
            for key, owner in zip(keys, owners, strict=True):
                if key is not None and key not in seen[owner]:
                    seen[owner][key] = logged[owner].get(key, table.empty)
                    if self._counters and key not in logged[owner]:
                        wanted.setdefault(table, []).append((key, self._requests[owner].timestamp or 0))
                        targets.setdefault(table, []).append(seen[owner])
        if self._counters and wanted:
            for table, rows in zip(wanted, self._counters.read(wanted), strict=True):
                for (key, _), target, row in zip(wanted[table], targets[table], rows, strict=True):
                    target[key] = row

    def _rows(self, table: CounterTable, keys: Sequence[Key | None], owners: list[int]) -> Rows:
        seen = [read[table.id] for read in self._read]
        rows = [seen[owner][key] for key, owner in zip(keys, owners, strict=True) if key is not None]
        known = np.array([key is not None for key in keys], bool)
        cells = Objects([None, *map(tuple, rows)]) if table.size else np.array([[np.nan] * len(table.events), *rows])
        return Rows(known.cumsum() * known, Snapshot(table.columns, cells))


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
