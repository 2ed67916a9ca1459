"""Tables computed from the log, as they stood at any moment of it. The events stay on disk."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgpack
import numpy as np
import pandas

from rankstream.features.columns.keys import Key
from rankstream.features.columns.layouts import Rows, Vocabulary
from rankstream.features.columns.types import Array, Floats, Index
from rankstream.features.graph.counters import CounterRow, CounterTable
from rankstream.features.graph.tables import Lookups, Query
from rankstream.features.runtime.counters import CounterKeys, CounterStore, Snapshot
from rankstream.offline.data.log import Logged
from rankstream.offline.materialize.log_events import Counted, Events, lists_actions, record_type

_STEP = 2**18


class HistoryWriter:
    """A writer that takes a table's events in any order, and leaves the files that `History` reads."""

    def __init__(self, table: Counted, folder: Path) -> None:
        self._table, self._keys, self._actions = table, Vocabulary(), Vocabulary()
        self._events, self._key_file = _files(table, folder)
        # Code 0 is no key's, so every search has a record before it.
        self._events.write_bytes(np.zeros(1, record_type(table)).tobytes())

    def add(self, events: Events) -> None:
        """Append one chunk's events."""
        records = events.records.copy()
        records["code"] = self._keys.encode([None, *events.keys]).codes[records["code"]]
        if lists_actions(self._table):
            records["amounts"] = self._actions.encode([None, *events.actions]).codes[records["amounts"].astype(int)]
        with self._events.open("ab") as file:
            file.write(records.tobytes())

    def finish(self) -> None:
        """Sorts by key, time and action, and turns amounts into each key's running totals."""
        records, actions = np.memmap(self._events, record_type(self._table), "r+"), sorted(self._actions.words[1:])
        amounts, starts = records["amounts"], range(0, len(records), _STEP)
        ranks = self._actions.encode([None, *actions]).codes.argsort()
        for start in starts if lists_actions(self._table) else ():
            amounts[start : start + _STEP] = ranks[amounts[start : start + _STEP].astype(int)]
        records.view(f"S{records.itemsize}").sort()
        for start in () if lists_actions(self._table) else starts:
            step = slice(start, start + _STEP + 1)  # One more, which carries the total into the next step.
            amounts[step] = (
                pandas.DataFrame(amounts[step].astype(float)).groupby(records["code"][step].astype(int)).cumsum()
            )
        self._key_file.write_bytes(msgpack.packb((self._keys.words[1:], actions)))


def _files(table: Counted, folder: Path) -> tuple[Path, Path]:
    return folder / f"{table.name}.events", folder / f"{table.name}.keys"


class History:
    """Running totals in the order of key, then time. A row at any moment is one search."""

    def __init__(self, table: Counted, folder: Path) -> None:
        self._table = table
        events, key_file = _files(table, folder)
        self._records = np.asarray(np.memmap(events, record_type(table), "r"))
        self._words, self._actions = msgpack.unpackb(key_file.read_bytes(), use_list=False)
        self._codes = {key: code for code, key in enumerate(self._words, 1)}

    def rows(self, keys: Sequence[Key | None], clocks: Array) -> Rows:
        """The row of each key, as it stood at that key's clock."""
        known, totals = self._totals_at(self._encode(keys), clocks)
        totals = np.vstack([np.full((1, totals.shape[1]), np.nan), totals])
        return Rows(np.arange(1, len(keys) + 1) * known, Snapshot(self._table.columns, totals))

    def in_window(self, keys: Sequence[Key], times: Array, window_ms: int, size: int | None) -> Sequence[CounterRow]:
        """The counter's row of each key, for the window that ends at that key's time."""
        codes, amounts = self._encode(keys), self._records["amounts"]
        starts, ends = (self._before(codes, np.maximum(times + 1 - back, 0)) * (codes > 0) for back in (window_ms, 0))
        if not size:
            return (self._so_far(codes, ends) - self._so_far(codes, starts)).astype(int).tolist()  # type: ignore[no-any-return]
        spans = zip(np.maximum(starts, ends - size).tolist(), ends.tolist(), strict=True)
        return [[self._actions[int(code) - 1] for code in amounts[start:end, 0].tolist()] for start, end in spans]

    def latest(self, until: int | None) -> Iterator[list[Any]]:
        """The table as it stood at `until`, or at the end of the log, in chunks for `write_table`."""
        for start in range(1, len(self._words) + 1, _STEP):
            codes = np.arange(start, min(start + _STEP, len(self._words) + 1))
            known, totals = self._totals_at(codes, np.full(len(codes), 2**62 if until is None else until))
            if keys := [self._words[code - 1] for code in codes[known].tolist()]:
                parts = [keys] if self._table.key_size == 1 else list(map(list, zip(*keys, strict=True)))
                yield [*parts, *totals[known].T.tolist()]

    def _encode(self, keys: Sequence[Key | None]) -> Index:
        return np.fromiter((self._codes.get(key, 0) for key in keys), np.intp, len(keys))

    def _totals_at(self, codes: Index, clocks: Array) -> tuple[Array, Floats]:
        ends = self._before(codes, clocks + 1)
        return (self._records["code"][ends - 1] == codes) & (codes > 0), self._so_far(codes, ends)

    def _so_far(self, codes: Index, ends: Index) -> Floats:
        """Each key's totals over its records before that one."""
        last = self._records[ends - 1]
        return np.where((last["code"] == codes)[:, None], last["amounts"], 0)

    def _before(self, codes: Index, times: Array) -> Index:
        """How many records have a lower code, or this one and an earlier time."""
        probes = np.zeros(len(codes), self._records.dtype)
        probes["code"], probes["time"] = codes, times
        as_bytes = f"S{probes.itemsize}"
        order, found = np.lexsort((times, codes)), np.empty(len(codes), np.intp)  # Neighbours are quick to find.
        found[order] = self._records.view(as_bytes).searchsorted(probes.view(as_bytes)[order])
        return found


class RebuiltCounters(CounterStore):
    """The `CounterStore` of the histories in a folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._histories: dict[CounterTable, History] = {}

    def read(self, wanted: CounterKeys, deadline: float | None = None) -> Sequence[Sequence[CounterRow]]:
        for table in wanted.keys() - self._histories.keys():
            self._histories[table] = History(table, self._folder)
        return [
            self._histories[table].in_window(
                [k for k, _ in pairs], np.array([t for _, t in pairs]), table.window_ms, table.size
            )
            for table, pairs in wanted.items()
        ]


class LookupsAsOf(Lookups):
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
