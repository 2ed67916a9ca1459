"""The reading of counters from Redis for a batch."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any

import msgspec

from rankstream.features.columns.layouts import picked
from rankstream.features.columns.types import Index
from rankstream.features.graph.counters import CounterRow, CounterTable, Leaderboard
from rankstream.features.runtime.counter_reads import CounterRows, KeysAt
from rankstream.features.runtime.counters import CounterKeys, Counters
from rankstream.ranking.clock import unix_ms
from rankstream.ranking.counters.rows import decode_row, field_of, recent_actions, totals_of
from rankstream.stream.live.counter_view import counter_view, why_incomplete
from rankstream.stream.live.field_cache import FieldCache
from rankstream.stream.live.leaders import Publication, read_command
from rankstream.stream.live.views import SHARDS, Confirmation, Position, Watermark, read_position
from rankstream.stream.stores.redis import RedisStore
from rankstream.stream.stores.redis_client import Command

_LEAST_SKEW_MS = 60_000
"""By how much the clocks of a client and a worker may always differ."""

_Reading = Callable[[Confirmation, Sequence[Any]], CounterRows]


class _ReadCounter:
    """One counter, with the furthest that this reader has seen each shard come, so that no count goes back."""

    def __init__(self, store: RedisStore, table: CounterTable) -> None:
        self.table, self.view = table, counter_view(store, table)
        self.why_stale: str | None = None
        """The reason that what it read last may be out of date."""
        self._fields = FieldCache()
        self._stored: list[bytes | None] = [None] * SHARDS
        self._positions = [Position()] * SHARDS
        self._watermark: Watermark | None = None

    def ask(self, wanted: KeysAt) -> tuple[list[Command], _Reading]:
        """The commands that read some rows, and a function that makes those of the replies."""
        if self.table.key_size == 1:
            read = self.view.read_in_shards(*self._fields.find(wanted.keys))
        else:  # Keys of several parts seldom recur.
            read = self.view.read_of(list(map(field_of, wanted.keys)))

        def rows(confirmation: Confirmation, replies: Sequence[Any]) -> CounterRows:
            self._check_shards(confirmation, read.shards, replies)
            values = read.values(replies).take(wanted.key_numbers)
            return _rows(self.table, values.tolist(), wanted.times_ms)

        return read.commands, rows

    def _check_shards(self, confirmation: Confirmation, shards: Sequence[int], replies: Sequence[Any]) -> None:
        """Set `why_stale` from the shards' replies. It raises `Stale` if one is below the watermark."""
        watermark, gaps = confirmation.watermark, list(confirmation.watermark.gaps)
        if watermark != self._watermark:
            self._watermark, self._stored = watermark, [None] * SHARDS
        for shard, reply in zip(shards, replies, strict=True):
            progress = reply[0]
            if progress is None or progress != self._stored[shard]:
                self._check(shard, progress, watermark)
            gaps += self._positions[shard].gaps
        self.why_stale = why_incomplete(self.table, gaps) if gaps else None
        if confirmation.current_for_s <= 0:
            self.why_stale = self.view.why_stale(watermark)

    def _check(self, shard: int, progress: bytes | None, watermark: Watermark) -> None:
        position, seen = read_position(progress), self._positions[shard]
        has_gone_back = position.generation == seen.generation and not position.has_read(seen.offsets)
        if has_gone_back or not position.reaches(watermark):
            raise self.view.unknown_error()
        self._stored[shard], self._positions[shard] = progress, position


class _ReadLeaderboard(_ReadCounter):
    """A leaderboard, of which a request reads the leaders that its writer has published."""

    def ask(self, wanted: KeysAt) -> tuple[list[Command], _Reading]:
        def rows(confirmation: Confirmation, replies: Sequence[Any]) -> CounterRows:
            ((content, *values),) = replies
            publication = msgspec.msgpack.decode(content, type=Publication) if content else None
            watermark = confirmation.watermark
            if publication is None or publication.generation != watermark.generation:
                raise self.view.unknown_error()
            self._check_shards(confirmation, (), ())
            if unix_ms() - publication.time_ms > watermark.max_staleness_s * 1000:
                self.why_stale = self.view.why_stale(watermark)
            return picked(list(map(_leaders_in, values)), wanted.key_numbers)

        return [read_command(self.view, list(map(field_of, wanted.keys)))], rows


@lru_cache(64)
def _leaders_in(value: bytes | None) -> CounterRow:
    return tuple(decode_row(value)) if value else ()


class RedisCounters(Counters):
    """The counters in Redis, for one thread."""

    def __init__(self, store: RedisStore) -> None:
        self._store = store
        self._counters: dict[str, _ReadCounter] = {}

    def read(self, wanted: CounterKeys, deadline: float | None = None) -> Sequence[CounterRows]:
        counters = [self._counter(table) for table in wanted]
        reads = [counter.ask(keys_at) for counter, keys_at in zip(counters, wanted.values(), strict=True)]
        commands = []
        for counter, (of_rows, _) in zip(counters, reads, strict=True):
            commands += counter.view.watermark_commands()
            commands += of_rows
        replies = iter(self._store.ask(commands, deadline))
        results = []
        for counter, (of_rows, rows) in zip(counters, reads, strict=True):
            confirmation = Confirmation.of(next(replies), next(replies))
            if confirmation is None:
                raise counter.view.unknown_error()
            own_replies = list(islice(replies, len(of_rows)))
            results.append(rows(confirmation, own_replies))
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
            kind = _ReadLeaderboard if isinstance(table, Leaderboard) else _ReadCounter
            self._counters[table.id] = kind(self._store, table)
        return self._counters[table.id]


def _rows(table: CounterTable, values: Sequence[bytes | None], times_ms: Index) -> CounterRows:
    """The row that each stored value gives at its time."""
    if table.size:
        windows = zip(values, table.window_starts(times_ms).tolist(), times_ms.tolist(), strict=True)
        return [
            recent_actions(decode_row(value), start, end)[-table.size :] if value else []
            for value, start, end in windows
        ]
    return totals_of(table, values, times_ms)
