"""Tables computed from the log, as they stood at any moment of it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rankstream.features.columns import Buffer, Column, Numbers, Rows, Vocabulary
from rankstream.features.datatypes import Array, Floats, Index
from rankstream.features.tables import Key, LogTable, Lookups, Query, Sum
from rankstream.offline.log import Logged


def visible_from(logged: Logged, outcome_time: int | None = None) -> int:
    """When an event enters the tables: at its own time, but always after its own request."""
    timed = logged.example.timestamp is not None
    return max(logged.clock + 1, (outcome_time or 0) if timed else 0)


class Events:
    """Collects what each event adds to one table, in any order."""

    def __init__(self, table: LogTable) -> None:
        self.table = table
        self.keys = Vocabulary()
        self.codes, self.times = Buffer(np.intp), Buffer(np.int64)
        self.amounts = Buffer(np.float64, len(table.aggregates))

    def add(self, batch: Sequence[Logged], keys: Sequence[Key | None]) -> None:
        """`keys` has one entry for each action of each example."""
        aggregates = list(self.table.aggregates.values())
        shown = [float(aggregate.event is None) for aggregate in aggregates]
        events = [aggregate.event and aggregate.event.casefold() for aggregate in aggregates]
        rows: list[tuple[Key | None, int, list[float]]] = []
        first = 0
        for logged in batch:
            shown_at = visible_from(logged)
            for position, outcomes in logged.outcomes.items():
                key = keys[first + position]
                if None in events:
                    rows.append((key, shown_at, shown))
                for outcome in outcomes:
                    if (event := outcome.event.casefold()) in events:
                        amounts = [
                            (own == event) * (outcome.value if isinstance(a, Sum) else 1.0)
                            for a, own in zip(aggregates, events, strict=True)
                        ]
                        rows.append((key, visible_from(logged, outcome.timestamp), amounts))
            first += len(logged.example.actions)
        if rows := [row for row in rows if row[0] is not None]:
            row_keys, times, added = zip(*rows, strict=True)
            self.codes.extend(self.keys.encode(row_keys).codes)
            self.times.extend(np.array(times))
            self.amounts.extend(np.array(added))


class History:
    """Running totals in the order of key, then time. A row at any moment is one subtraction."""

    def __init__(self, events: Events) -> None:
        self.table = events.table
        self._keys = events.keys
        size = events.codes.size
        self._moments, ranks = np.unique(events.times.data[:size], return_inverse=True)
        self._stride = len(self._moments) + 1
        places = events.codes.data[:size] * self._stride + ranks
        order = places.argsort(kind="stable")
        self._places = places[order]
        self._totals = np.zeros((size + 1, len(self.table.aggregates)))
        events.amounts.data[order].cumsum(axis=0, out=self._totals[1:])

    def rows(self, keys: Sequence[Key | None], clocks: Array) -> Rows:
        codes = np.fromiter((self._keys.get(key, 0) for key in keys), np.intp, len(keys))
        known, totals = self._totals_at(codes, clocks)
        totals = np.vstack([np.full((1, totals.shape[1]), np.nan), totals])
        columns = dict(zip(self.table.aggregates, totals.T, strict=True))
        return Rows(np.arange(1, len(keys) + 1) * known, _Snapshot(columns))

    def latest(self, until: int | None) -> Iterator[list[Any]]:
        """The table as it stood at `until`, or at the end of the log: one chunk for `write_table`."""
        codes = np.arange(1, len(self._keys))
        known, totals = self._totals_at(codes, np.full(len(codes), 2**62 if until is None else until))
        keys = [self._keys.words[code] for code in codes[known].tolist()]
        if keys:
            parts = [keys] if self.table.key_size == 1 else list(map(list, zip(*keys, strict=True)))
            yield [*parts, *totals[known].T.tolist()]

    def _totals_at(self, codes: Index, clocks: Array) -> tuple[Array, Floats]:
        start = self._places.searchsorted(codes * self._stride)
        end = self._places.searchsorted(codes * self._stride + self._moments.searchsorted(clocks, "right"))
        return end > start, self._totals[end] - self._totals[start]


class _Snapshot:
    memo_bytes = 0

    def __init__(self, columns: Mapping[str, Floats]) -> None:
        self._columns = columns

    @property
    def names(self) -> Iterable[str]:
        return self._columns

    def take(self, name: str, slots: Index) -> Column:
        return Numbers(self._columns[name][slots])

    def numbers(self, names: Sequence[str], slots: Index) -> Floats:
        return np.array([self._columns[name][slots] for name in names])

    def codes(self, names: Sequence[str], slots: Index) -> tuple[Index, list[int]]:
        raise AssertionError("a log table has only floats")


class LookupsAsOf:
    """Log tables as each example of one batch found them. Other tables come from `fixed`."""

    def __init__(self, fixed: Lookups, histories: Mapping[str, History], batch: Sequence[Logged]) -> None:
        self._fixed = fixed
        self._histories = histories
        self._clocks = np.array([logged.clock for logged in batch], np.int64)

    def resolve(self, queries: Sequence[Query]) -> Sequence[Rows]:
        fixed = iter(self._fixed.resolve([q for q in queries if q.table.name not in self._histories]))
        return [
            self._histories[query.table.name].rows(query.keys, self._clocks[query.requests()])
            if query.table.name in self._histories
            else next(fixed)
            for query in queries
        ]
