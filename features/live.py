"""Live counters: tables that feedback keeps current. A row holds for one request, so it is never cached."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import msgspec
import numpy as np

from rankstream.features.columns import Column, Numbers, Objects, Rows
from rankstream.features.datatypes import Floats, Index
from rankstream.features.frame import Request
from rankstream.features.nodes import Expression
from rankstream.features.tables import Key, Lookups, Query, Table

ACTION_KEY, IMPRESSION = "action", "impression"

LiveRow = Sequence[Any]
"""A count for each column, or else the recent actions, oldest first."""


@dataclass(frozen=True, eq=False)
class LiveTable(Table):
    """It counts the events in the window that ends at the request's time. `key` names the feedback's keys."""

    key: tuple[str, ...]
    key_nodes: Mapping[str, Expression]
    """Where a logged request has those keys, for rebuilding the table from a log."""
    events: tuple[str, ...]
    """Of each column, in lower case."""
    window_ms: int
    size: int | None
    """If it is set, the one column lists this many of the latest actions."""

    @cached_property
    def id(self) -> str:
        """Changes with the meaning of a row, so that a logged row is never taken for another counter's."""
        meaning = msgspec.msgpack.encode((self.key, self.events, self.window_ms, self.size))
        return f"{self.name}:{hashlib.sha256(meaning).hexdigest()[:8]}"

    @property
    def empty(self) -> LiveRow:
        return () if self.size else (0,) * len(self.events)


class Reading(msgspec.Struct, frozen=True):
    """What one request read of one live table."""

    keys: list[str | tuple[str, ...]]
    rows: list[list[int | str]]

    def __post_init__(self) -> None:
        if len(self.keys) != len(self.rows):
            raise ValueError("a counter needs one row for each key")


Wanted = Mapping[LiveTable, Sequence[tuple[Key, int]]]
"""Keys, each with the time at which its window ends."""


class Counters(Protocol):
    def read(self, wanted: Wanted) -> Sequence[Sequence[LiveRow]]:
        """All at once, in the order asked."""


class LiveLookups:
    """For one batch. A logged request gets the rows that it read then. With no `counters`, all others are empty."""

    def __init__(self, fixed: Lookups, counters: Counters | None, requests: Sequence[Request]) -> None:
        self._fixed, self._counters, self._requests = fixed, counters, requests
        self._read: list[dict[str, dict[Any, Any]]] = [{} for _ in requests]

    def readings(self, request: int) -> dict[str, Reading]:
        return {name: Reading(list(rows), list(rows.values())) for name, rows in self._read[request].items()}

    def resolve(self, queries: Sequence[Query]) -> Sequence[Rows]:
        live = [(q.table, q.keys, q.requests().tolist()) for q in queries if isinstance(q.table, LiveTable)]
        fixed = iter(self._fixed.resolve([query for query in queries if not isinstance(query.table, LiveTable)]))
        self._fetch(live)
        results = (self._rows(*query) for query in live)
        return [next(results if isinstance(query.table, LiveTable) else fixed) for query in queries]

    def _fetch(self, live: Sequence[tuple[LiveTable, Sequence[Key | None], list[int]]]) -> None:
        wanted: dict[LiveTable, list[tuple[Key, int]]] = {}
        targets: dict[LiveTable, list[dict[Key, Any]]] = {}
        for table, keys, owners in live:
            own = [read.setdefault(table.id, {}) for read in self._read]
            logged = [_logged(request, table) for request in self._requests]
            for key, owner in zip(keys, owners, strict=True):
                if key is not None and key not in own[owner]:
                    own[owner][key] = logged[owner].get(key, table.empty)
                    if self._counters and key not in logged[owner]:
                        wanted.setdefault(table, []).append((key, self._requests[owner].timestamp or 0))
                        targets.setdefault(table, []).append(own[owner])
        if self._counters and wanted:
            for table, rows in zip(wanted, self._counters.read(wanted), strict=True):
                for (key, _), target, row in zip(wanted[table], targets[table], rows, strict=True):
                    target[key] = row

    def _rows(self, table: LiveTable, keys: Sequence[Key | None], owners: list[int]) -> Rows:
        own = [read[table.id] for read in self._read]
        rows = [own[owner][key] for key, owner in zip(keys, owners, strict=True) if key is not None]
        known = np.array([key is not None for key in keys], bool)
        columns: Iterable[Column] = [Objects([None, *map(tuple, rows)])]
        if not table.size:
            columns = map(Numbers, np.array([[np.nan] * len(table.events), *rows], np.float64).T)
        return Rows(known.cumsum() * known, Snapshot(dict(zip(table.columns, columns, strict=True))))


def _logged(request: Request, table: LiveTable) -> Mapping[Key, LiveRow]:
    reading = (getattr(request, "counters", None) or {}).get(table.id)
    return dict(zip(reading.keys, reading.rows, strict=True)) if reading else {}


class Snapshot:
    """Rows that hold for one batch. The first is that of an unknown key."""

    memo_bytes = 0

    def __init__(self, columns: Mapping[str, Column]) -> None:
        self._columns = columns

    @property
    def names(self) -> Iterable[str]:
        return self._columns

    def take(self, name: str, slots: Index) -> Column:
        return self._columns[name].take(slots)

    def numbers(self, names: Sequence[str], slots: Index) -> Floats:
        return np.array([self._columns[name].floats()[slots] for name in names])

    def codes(self, names: Sequence[str], slots: Index) -> tuple[Index, list[int]]:
        raise AssertionError("a snapshot has no coded column")
