"""The reading of counters from Redis for a batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rankstream.features.columns.message_pack import ARRAY, as_float, read_value, skip_value
from rankstream.features.columns.types import Index
from rankstream.features.graph.counters import CounterTable
from rankstream.features.kernels import DoubleMatrix, Integers, Out, kernel
from rankstream.features.runtime.counter_reads import CounterRows
from rankstream.features.runtime.counters import CounterKeys, Counters
from rankstream.ranking.clock import unix_ms
from rankstream.ranking.counters.rows import decode_row, fields_of, recent_actions
from rankstream.stream.live.counter_view import counter_view, why_incomplete
from rankstream.stream.live.views import SHARDS, Confirmation, Position, Watermark, read_position
from rankstream.stream.stores.redis import RedisStore

_LEAST_SKEW_MS = 60_000
"""By how much the clocks of a client and a worker may always differ."""


class _ReadCounter:
    """One counter, with the furthest that this reader has seen each shard come, so that no count goes back."""

    def __init__(self, store: RedisStore, table: CounterTable) -> None:
        self.table, self.view = table, counter_view(store, table)
        self.why_stale: str | None = None
        """The reason that what it read last may be out of date."""
        self._stored: list[bytes | None] = [None] * SHARDS
        self._positions = [Position()] * SHARDS
        self._watermark: Watermark | None = None

    def values(self, confirmation: Confirmation | None, replies: Sequence[tuple[int, Any]]) -> list[bytes | None]:
        """The rows in the shards' replies. It raises `Stale` if a shard is below the watermark."""
        if confirmation is None:
            raise self.view.unknown_error()
        watermark, values = confirmation.watermark, []
        if watermark != self._watermark:
            self._watermark, self._stored = watermark, [None] * SHARDS
        for shard, (progress, *rows) in replies:
            if progress is None or progress != self._stored[shard]:
                self._check(shard, progress, watermark)
            values += rows
        gaps = [*watermark.gaps, *(gap for shard, _ in replies for gap in self._positions[shard].gaps)]
        self.why_stale = why_incomplete(self.table, gaps) if gaps else None
        if confirmation.current_for_s <= 0:
            self.why_stale = self.view.why_stale(watermark)
        return values

    def _check(self, shard: int, progress: bytes | None, watermark: Watermark) -> None:
        position, seen = read_position(progress), self._positions[shard]
        has_gone_back = position.generation == seen.generation and not position.has_read(seen.offsets)
        if has_gone_back or not position.reaches(watermark):
            raise self.view.unknown_error()
        self._stored[shard], self._positions[shard] = progress, position


class RedisCounters(Counters):
    """The counters in Redis, for one thread."""

    def __init__(self, store: RedisStore) -> None:
        self._store = store
        self._counters: dict[str, _ReadCounter] = {}

    def read(self, wanted: CounterKeys, deadline: float | None = None) -> Sequence[CounterRows]:
        counters = [self._counter(table) for table in wanted]
        reads = [self._counter(table).view.read_commands(fields_of(keys)) for table, (keys, _) in wanted.items()]
        commands = []
        for counter, (_, of_shards) in zip(counters, reads, strict=True):
            commands += counter.view.watermark_commands()
            commands += [command for _, command in of_shards]
        replies = iter(self._store.ask(commands, deadline))
        results = []
        for counter, (order, of_shards), (_, times_ms) in zip(counters, reads, wanted.values(), strict=True):
            confirmation = Confirmation.of(next(replies), next(replies))
            values = counter.values(confirmation, [(shard, next(replies)) for shard, _ in of_shards])
            results.append(_rows(counter.table, values, order, times_ms))
        return results

    def why_stale(self, table: CounterTable, time_ms: int) -> str | None:
        counter = self._counter(table)
        ahead_ms = time_ms - unix_ms()
        if ahead_ms > _LEAST_SKEW_MS:
            return f"the request is dated {ahead_ms // 1000:,} s ahead, and {counter.view} has no events from then"
        if -ahead_ms > max(_LEAST_SKEW_MS, table.lateness_ms) and time_ms > table.window_ms:
            return f"the request is dated {-ahead_ms // 1000:,} s ago, and {counter.view} has dropped events from then"
        return counter.why_stale

    def _counter(self, table: CounterTable) -> _ReadCounter:
        if table.id not in self._counters:
            self._counters[table.id] = _ReadCounter(self._store, table)
        return self._counters[table.id]


def _rows(table: CounterTable, values: Sequence[bytes | None], order: Index, times_ms: Index) -> CounterRows:
    """The row of each key, where `order` has the key of each value."""
    starts_ms = table.window_starts(times_ms)
    if table.size:
        in_order = map(values.__getitem__, order.argsort().tolist())
        windows = zip(in_order, starts_ms.tolist(), times_ms.tolist(), strict=True)
        return [
            recent_actions(decode_row(value), start, end)[-table.size :] if value else []
            for value, start, end in windows
        ]
    totals = np.zeros((len(values), len(table.events)))
    _add_up(b"".join([value or b"\x90" for value in values]), order, starts_ms, times_ms, table.half_life_ms, totals)
    return totals


@kernel
def _add_up(
    rows: bytes, order: Integers, starts: Integers, ends: Integers, half_life: int, totals: Out[DoubleMatrix]
) -> None:
    """`rows` stand end to end. Each gives the total of its entries in its window, or else decays to its end."""
    at, columns = 0, totals.shape[1]
    for row in order:
        kind, count, at = read_value(rows, at)
        if kind != ARRAY or not count:
            continue
        at = skip_value(rows, skip_value(rows, at))
        for _ in range(min(count - 2, len(rows)) // (columns + 1)):
            _, time, at = read_value(rows, at)
            weight = 1.0 * (starts[row] <= time <= ends[row])
            if weight and half_life:
                weight = 2.0 ** ((time - ends[row]) / half_life)
            for column in range(columns):
                kind, number, at = read_value(rows, at)
                totals[row, column] += weight * as_float(kind, number)
