"""Tables computed from the log, as they stood at any moment of it. The events stay on disk."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import repeat
from pathlib import Path
from typing import Any

import msgpack
import numpy as np

from rankstream.features.columns.keys import Key
from rankstream.features.columns.layouts import Rows, Vocabulary
from rankstream.features.columns.types import Array, Floats, Index
from rankstream.features.counting import CountedTable, Increments, lists_actions
from rankstream.features.graph.counters import CounterTable, Leaderboard
from rankstream.features.graph.tables import LogTable, Query
from rankstream.features.kernels import ByteMatrix, DoubleMatrix, Integers, Out, kernel, subroutine
from rankstream.features.runtime.counter_reads import CounterRows, KeysAt, Snapshot
from rankstream.features.runtime.counters import CounterKeys, Counters
from rankstream.features.runtime.sources import TableReader, TableSource
from rankstream.offline.materialize.leader_history import LeaderHistory

_STEP = 2**18
_CODE_END, _TIME_END = 4, 12
"""The bytes of a `record_type` at which its first two fields end."""


def record_type(table: CountedTable) -> np.dtype[Any]:
    """The NumPy type of a table's events. It is big-endian, so that records sort as plain bytes, in place."""
    return np.dtype([("code", ">u4"), ("time", ">u8"), ("amounts", ">f8", (len(table.columns),))])


class HistoryWriter:
    """A writer that takes a table's events in any order, and leaves the files that `History` reads."""

    def __init__(self, table: CountedTable, folder: Path) -> None:
        self._table, self._keys, self._actions = table, Vocabulary(), Vocabulary()
        self._events, self._key_file = _files(table, folder)
        # Code 0 is no key's, so every search has a record before it.
        self._events.write_bytes(np.zeros(1, record_type(table)).tobytes())

    def add(self, increments: Increments) -> None:
        """Append one chunk's increments."""
        increments = increments.where(increments.codes > 0)
        records = np.empty(len(increments.codes), record_type(self._table))
        records["code"] = self._keys.encode(increments.keys).codes[increments.codes]
        records["time"], records["amounts"] = increments.times_ms, increments.amounts
        if lists_actions(self._table):
            records["amounts"] = self._actions.encode(increments.actions).codes[increments.amounts.astype(int)]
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
            totals = amounts[step].astype(np.float64)
            codes, times = (records[name][step].astype(np.int64) for name in ("code", "time"))
            _accumulate(codes, times, self._table.half_life_ms, totals)
            amounts[step] = totals
        self._key_file.write_bytes(msgpack.packb((self._keys.words[1:], actions)))


@kernel
def _accumulate(codes: Integers, times: Integers, half_life: int, amounts: Out[DoubleMatrix]) -> None:
    for row in range(1, len(codes)):
        weight = 2.0 ** ((times[row - 1] - times[row]) / half_life) if half_life else 1.0
        for column in range(amounts.shape[1] if codes[row] == codes[row - 1] else 0):
            amounts[row, column] += amounts[row - 1, column] * weight


def _files(table: CountedTable, folder: Path) -> tuple[Path, Path]:
    return folder / f"{table.name}.events", folder / f"{table.name}.keys"


class History:
    """Running totals in the order of key, then time. A row at any moment is one search."""

    def __init__(self, table: CountedTable, folder: Path) -> None:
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

    def counts(self, wanted: KeysAt) -> CounterRows:
        """Some rows of the counter."""
        table, times = self._table, wanted.times_ms
        assert isinstance(table, CounterTable)
        if isinstance(table, Leaderboard):
            return self._leaders.rows(wanted.each_key(), times)
        codes = self._encode(wanted.keys).take(wanted.key_numbers)
        if not table.size:
            return self._totals_at(codes, times)[1]
        starts, ends = (
            self._before(codes, moments) * (codes > 0) for moments in (table.window_starts(times), times + 1)
        )
        spans, amounts = (
            zip(np.maximum(starts, ends - table.size).tolist(), ends.tolist(), strict=True),
            self._records["amounts"],
        )
        return [[self._actions[int(code) - 1] for code in amounts[start:end, 0].tolist()] for start, end in spans]

    @cached_property
    def _leaders(self) -> LeaderHistory:
        assert isinstance(self._table, Leaderboard)
        codes, times_ms = (self._records[name][1:].astype(np.intp) for name in ("code", "time"))
        return LeaderHistory(self._table, self._words, codes - 1, times_ms)

    def latest(self, until: int | None) -> Iterator[list[Any]]:
        """The table as it stood at `until`, or at the end of the log, in chunks for `write_table`."""
        steps = range(0, len(self._records), _STEP)
        last = max(int(self._records["time"][start : start + _STEP].max()) for start in steps)
        for start in range(1, len(self._words) + 1, _STEP):
            codes = np.arange(start, min(start + _STEP, len(self._words) + 1))
            known, totals = self._totals_at(codes, np.full(len(codes), last if until is None else min(last, until)))
            keys = [self._words[code - 1] for code in codes[known].tolist()]
            if keys:
                parts = [keys] if self._table.key_size == 1 else list(map(list, zip(*keys, strict=True)))
                yield [*parts, *totals[known].T.tolist()]

    def _encode(self, keys: Sequence[Key | None]) -> Index:
        return np.fromiter(map(self._codes.get, keys, repeat(0)), np.intp, len(keys))

    def _totals_at(self, codes: Index, clocks: Array) -> tuple[Array, Floats]:
        table, ends = self._table, self._before(codes, clocks + 1)
        last = self._records.take(ends - 1)
        totals = _totals_in(last, codes)
        if table.window_ms:
            starts = self._before(codes, np.minimum(table.window_starts(clocks), clocks + 1))
            totals = totals - _totals_in(self._records.take(starts - 1), codes)
        elif table.half_life_ms:
            totals = (
                totals * np.exp2(np.minimum(0, last["time"].astype(np.int64) - clocks) / table.half_life_ms)[:, None]
            )
        return (last["code"] == codes) & (codes > 0), totals

    def _before(self, codes: Index, times: Array) -> Index:
        """How many records have a lower code, or this one and an earlier time."""
        found = np.empty(len(codes), np.intp)
        _count_before(self._records.view(np.uint8).reshape(len(self._records), -1), codes, times, found)
        return found


def _totals_in(records: Array, codes: Index) -> Floats:
    """The running totals in each record, or zeros if it is another key's."""
    return np.where((records["code"] == codes)[:, None], records["amounts"], 0)


@kernel
def _count_before(records: ByteMatrix, codes: Integers, times: Integers, found: Out[Integers]) -> None:
    """A binary search for each code and time. Each round halves all the ranges, so their cache misses overlap."""
    found[:], size = 0, len(records)
    while size > 1:
        half = size // 2
        for probe in range(len(codes)):
            found[probe] += half * _is_before(records, found[probe] + half, codes[probe], times[probe])
        size -= half
    for probe in range(len(codes)):
        found[probe] += _is_before(records, found[probe], codes[probe], times[probe])


@subroutine
def _is_before(records: Array, row: int, code: int, time: int) -> bool:
    own_code = _big_endian(records, row, 0, _CODE_END)
    own_time = _big_endian(records, row, _CODE_END, _TIME_END)
    return (own_code < code) | ((own_code == code) & (own_time < time))


@subroutine
def _big_endian(records: Array, row: int, start: int, end: int) -> int:
    number = 0
    for at in range(start, end):
        number = (number << 8) | records[np.uint64(row), np.uint64(at)]
    return number


class RebuiltCounters(Counters):
    """The counters of the histories in a folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._histories: dict[CounterTable, History] = {}

    def read(self, wanted: CounterKeys, deadline: float | None = None) -> Sequence[CounterRows]:
        for table in wanted.keys() - self._histories.keys():
            self._histories[table] = History(table, self._folder)
        return [self._histories[table].counts(keys_at) for table, keys_at in wanted.items()]


class LogTables(TableSource):
    """The source of log tables as each example found them, from the histories in a folder."""

    def __init__(self, tables: Iterable[LogTable], folder: Path) -> None:
        self._histories = {table.name: History(table, folder) for table in tables}

    def resolve(self, queries: Sequence[Query], reader: TableReader) -> Sequence[Rows]:
        assert reader.clocks is not None
        return [
            self._histories[query.table.name].rows(query.keys, reader.clocks[query.requests()]) for query in queries
        ]
