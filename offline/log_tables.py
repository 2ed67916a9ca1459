"""Tables computed from the log, as they stood at any moment of it. The events stay on disk."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgpack
import numpy as np

from rankstream.features.columns import Column, Numbers, Rows, Vocabulary
from rankstream.features.datatypes import Array, Floats, Index
from rankstream.features.tables import Key, LogTable, Lookups, Query, Sum
from rankstream.offline.log import Logged

_STEP = 2**18


def visible_from(logged: Logged, outcome_time: int | None = None) -> int:
    """When an event enters the tables: at its own time, but always after its own request."""
    timed = logged.example.timestamp is not None
    return max(logged.clock + 1, (outcome_time or 0) if timed else 0)


def _record(table: LogTable) -> np.dtype[Any]:
    """Big-endian, so that records sort as plain bytes, in place."""
    return np.dtype([("code", ">u4"), ("time", ">u8"), ("amounts", "<f8", (len(table.aggregates),))])


class Events(NamedTuple):
    """What some examples add to one table. A record's code counts `keys` from 1."""

    keys: Sequence[Key]
    records: Array


def events_of(table: LogTable, batch: Sequence[Logged], keys: Sequence[Key | None]) -> Events:
    """`keys` has one entry for each action of each example."""
    aggregates = list(table.aggregates.values())
    shown = [float(aggregate.event is None) for aggregate in aggregates]
    events = [aggregate.event and aggregate.event.casefold() for aggregate in aggregates]
    known, rows, first = Vocabulary(), [], 0
    for logged in batch:
        shown_at = visible_from(logged)
        for position, outcomes in logged.outcomes.items():
            if not (code := known[keys[first + position]]):
                continue
            if None in events:
                rows.append((code, shown_at, shown))
            for outcome in outcomes:
                if (event := outcome.event.casefold()) in events:
                    amounts = [
                        (own == event) * (outcome.value if isinstance(a, Sum) else 1.0)
                        for a, own in zip(aggregates, events, strict=True)
                    ]
                    rows.append((code, visible_from(logged, outcome.timestamp), amounts))
        first += len(logged.example.actions)
    return Events(known.words[1:], np.array(rows, _record(table)))


class HistoryWriter:
    """Takes a table's events in any order, and leaves the files that `History` reads."""

    def __init__(self, table: LogTable, folder: Path) -> None:
        self._table, self._keys = table, Vocabulary()
        self._events, self._key_file = _files(table, folder)
        # Code 0 is no key's, so every search has a record before it.
        self._events.write_bytes(np.zeros(1, _record(table)).tobytes())

    def add(self, events: Events) -> None:
        records = events.records.copy()
        records["code"] = self._keys.encode([None, *events.keys]).codes[records["code"]]
        with self._events.open("ab") as file:
            file.write(records.tobytes())

    def finish(self) -> None:
        """Sorts by key and time, and turns the amounts into running totals."""
        records = np.memmap(self._events, _record(self._table), "r+")
        records.view(f"S{records.itemsize}").sort()
        amounts = records["amounts"]
        for start in range(0, len(amounts), _STEP):
            step = slice(start, start + _STEP + 1)  # One more, which carries the total into the next step.
            amounts[step] = amounts[step].cumsum(axis=0)
        self._key_file.write_bytes(msgpack.packb(self._keys.words[1:]))


def _files(table: LogTable, folder: Path) -> tuple[Path, Path]:
    return folder / f"{table.name}.events", folder / f"{table.name}.keys"


class History:
    """Running totals in the order of key, then time. A row at any moment is one subtraction."""

    def __init__(self, table: LogTable, folder: Path) -> None:
        self.table = table
        events, key_file = _files(table, folder)
        self._records = np.asarray(np.memmap(events, _record(table), "r"))
        self._words = msgpack.unpackb(key_file.read_bytes(), use_list=False)
        self._codes = {key: code for code, key in enumerate(self._words, 1)}
        codes = np.arange(len(self._words) + 1)
        self._starts = self._before(codes, np.zeros_like(codes))

    def rows(self, keys: Sequence[Key | None], clocks: Array) -> Rows:
        codes = np.fromiter((self._codes.get(key, 0) for key in keys), np.intp, len(keys))
        known, totals = self._totals_at(codes, clocks)
        totals = np.vstack([np.full((1, totals.shape[1]), np.nan), totals])
        columns = dict(zip(self.table.aggregates, totals.T, strict=True))
        return Rows(np.arange(1, len(keys) + 1) * known, _Snapshot(columns))

    def latest(self, until: int | None) -> Iterator[list[Any]]:
        """The table as it stood at `until`, or at the end of the log, in chunks for `write_table`."""
        for start in range(1, len(self._words) + 1, _STEP):
            codes = np.arange(start, min(start + _STEP, len(self._words) + 1))
            known, totals = self._totals_at(codes, np.full(len(codes), 2**62 if until is None else until))
            if keys := [self._words[code - 1] for code in codes[known].tolist()]:
                parts = [keys] if self.table.key_size == 1 else list(map(list, zip(*keys, strict=True)))
                yield [*parts, *totals[known].T.tolist()]

    def _totals_at(self, codes: Index, clocks: Array) -> tuple[Array, Floats]:
        start, end = self._starts[codes], self._before(codes, clocks + 1)
        totals = self._records["amounts"]
        return (end > start) & (codes > 0), totals[end - 1] - totals[start - 1]

    def _before(self, codes: Index, times: Array) -> Index:
        """How many records have a lower code, or this one and an earlier time."""
        probes = np.zeros(len(codes), self._records.dtype)
        probes["code"], probes["time"] = codes, times
        as_bytes = f"S{probes.itemsize}"
        return self._records.view(as_bytes).searchsorted(probes.view(as_bytes))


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
