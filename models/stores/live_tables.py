"""Live tables in Redis, and one process's cache of their rows.

A shard's script publishes each change as it stores it. A thread in each reading process follows those messages, so a
cached row is replaced with no question to Redis.
"""

import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgpack
import msgspec

from rankstream.features.columns.keys import Key
from rankstream.features.columns.layouts import Rows
from rankstream.features.graph.tables import LiveTable, Query
from rankstream.features.runtime.live_tables import LiveTables, versioned_columns
from rankstream.features.runtime.row_cache import CachedTables, Row, RowCache, RowStore
from rankstream.models.errors import Unavailable
from rankstream.models.packages.table_file import type_name
from rankstream.models.stores.redis import RedisStore
from rankstream.models.stores.redis_client import ROW_TIMEOUT_S
from rankstream.models.stores.views import SCRIPT_START, SHARDS, Declaration, Progress, View, read_progress
from rankstream.models.wire.rows import as_row

TOMBSTONE_MS = 20 * 3_600_000
"""Kafka keeps a delete for a day by default. A shard that nobody has written to for this long is built again."""
_MOST_WAITING = 50_000
"""With more changes than this between two batches, a process drops the table's rows instead."""
_CHECK_S, _RETRY_S = 0.5, 0.05

_WRITE = (
    SCRIPT_START
    + """
local channel, tombstone_life = unpack(settings)
if progress[1] ~= origin or to > from and now - progress[7] > tombstone_life then
    redis.call('UNLINK', key)
    offsets = {}
    progress = {origin, offsets, 0, 0, 0, now, now, {progress[1] ~= origin and progress[1] or '', now}}
end
if not advance() then return offsets[partition + 1] end
for _, change in ipairs(changes) do
    if change[3] == '' then redis.call('HDEL', key, change[1]) else redis.call('HSET', key, change[1], change[3]) end
end
if to > from then redis.call('PUBLISH', channel, ARGV[1]) end
return -1
"""
)

_encode, _decode = msgspec.msgpack.encode, msgspec.msgpack.Decoder().decode
_decode_key = msgspec.msgpack.Decoder(str | tuple[str, ...]).decode

Change = tuple[bytes, int, bytes]
"""A row's field, the offset of its record, and its value, which is empty for a delete."""


def table_change(key: Key, offset: int, cells: Sequence[Any] | None) -> Change:
    """The change that a record makes. `cells` start with the version."""
    return _encode(key), offset, b"" if cells is None else _encode(cells)


def stored_keys(view: View) -> Iterable[Key]:
    """The keys of a live table's rows."""
    return (_decode_key(field) for shard in range(SHARDS) for field, _ in view.rows(shard))


def stored_row(view: View, key: Key) -> dict[str, Any] | None:
    """One row of a live table. It raises `Stale` unless that is current."""
    _, ((_, command),) = view.reads([_encode(key)])
    floor, (progress, value) = view.store.run([("GET", view.floor_key), command])
    if not (floor and read_progress(progress).reaches(read_progress(floor))):
        raise view.unvouched()
    return value and as_row(sorted(view.declaration.columns), _decode(value)[1:])


class TableView(View):
    """The view of one live table. `fields` are the fields of requests that each part of its key is looked up with."""

    script = _WRITE

    def __init__(self, store: RedisStore, table: LiveTable, fields: tuple[tuple[str, ...], ...] = ()) -> None:
        columns = {name: type_name(kind) for name, kind in table.columns.items()}
        super().__init__(store, Declaration(table.id, table.name, "table", table.key or (), columns, fields))
        self.table, self.channel = table, store.key("view", table.id, "changes")

    @property
    def settings(self) -> Sequence[Any]:
        return self.channel, TOMBSTONE_MS

    def combined(self, changes: Iterable[Change]) -> list[Change]:
        return list({change[0]: change for change in changes}.values())


class _Followed:
    """What one process has heard of one table. Its thread and its batches share it under a lock."""

    def __init__(self, view: TableView) -> None:
        self.view, self.columns = view, versioned_columns(view.table)
        self.origin = ""
        self.heard: list[dict[int, int]] = [{} for _ in range(SHARDS)]
        """The next offset of each partition, for each shard."""
        self.waiting: dict[bytes, bytes] = {}
        self.has_missed = False
        self.valid_until = 0.0

    def offsets(self, shard: int) -> tuple[int, ...]:
        heard = self.heard[shard]
        return tuple(heard.get(partition, 0) for partition in range(max(heard, default=-1) + 1))

    def hear(self, shard: int, origin: str, partition: int, start: int, end: int, changes: Iterable[Change]) -> None:
        """Take one write. A shard that is being rebuilt repeats old changes, which must not replace newer rows."""
        if origin != self.origin:
            self.origin, self.heard, self.has_missed, self.valid_until = origin, [{} for _ in range(SHARDS)], True, 0
        heard = self.heard[shard].get(partition, 0)
        self.waiting.update((field, value) for field, offset, value in changes if offset >= heard)
        self.heard[shard][partition] = max(heard, end)
        if start > heard or len(self.waiting) > _MOST_WAITING:
            self.waiting, self.has_missed = {}, True


class _Listener:
    """The thread that follows the changes to some tables, and checks them against the floors."""

    def __init__(self, store: RedisStore, tables: Iterable[LiveTable]) -> None:
        self.tables = {table.id: _Followed(TableView(store, table)) for table in tables}
        self.lock, self.stopping, self.has_vouched = threading.Lock(), threading.Event(), threading.Event()
        self.trouble: str | None = None
        self._store = store
        threading.Thread(target=self._run, name="rankstream-live-tables", daemon=True).start()

    def _run(self) -> None:
        while not self.stopping.is_set():
            try:
                with self._store.subscription([table.view.channel for table in self.tables.values()]) as receive:
                    self._skip_to_now()
                    self._follow(receive)
            except Unavailable as error:
                self.trouble = str(error)
                self.stopping.wait(4 * _RETRY_S)

    def _skip_to_now(self) -> None:
        for table in self.tables.values():
            shards = table.view.progress()
            with self.lock:
                for shard, progress in enumerate(shards):
                    for partition, offset in enumerate(progress.offsets):
                        table.hear(shard, progress.origin, partition, offset, offset, ())

    def _follow(self, receive: Callable[[float], bytes | None]) -> None:
        """It returns if it has not heard of something that Redis has had for a while."""
        due, doubts = 0.0, 0
        while not self.stopping.is_set() and doubts < 3:
            if message := receive(max(0, due - time.monotonic())):
                with self.lock, suppress(ValueError, LookupError, TypeError):
                    view, shard, origin, partition, start, end, _, _, changes = msgpack.unpackb(message, raw=True)
                    self.tables[view.decode()].hear(shard, origin.decode(), partition, start, end, changes)
            if time.monotonic() >= due:
                doubts = 0 if self._check() or message else doubts + 1
                is_valid = all(table.valid_until > time.monotonic() for table in self.tables.values())
                due = time.monotonic() + (_CHECK_S if is_valid else _RETRY_S)
                if is_valid:
                    self.has_vouched.set()

    def _check(self) -> bool:
        """Extend each table's time, and say whether it has heard of all that the floors cover."""
        asked, has_heard = time.monotonic(), True
        for table in self.tables.values():
            content, left_ms = self._store.run([(command, table.view.floor_key) for command in ("GET", "PTTL")])
            floor, self.trouble = read_progress(content), None
            with self.lock:
                table.hear(0, floor.origin or table.origin, 0, 0, 0, ())
                if not all(Progress(table.origin, table.offsets(at)).reaches(floor) for at in range(SHARDS)):
                    has_heard = False
                elif content:
                    table.valid_until = max(table.valid_until, asked + left_ms / 1000)
        return has_heard


class RedisLiveTables(LiveTables):
    """The `LiveTables` in Redis, for one thread."""

    def __init__(self, store: RedisStore, tables: Sequence[LiveTable], cache: RowCache | None = None) -> None:
        self._store, self._listener = store, _Listener(store, tables)
        self._tables = {table.name: self._listener.tables[table.id] for table in tables}
        columns = {name: table.columns for name, table in self._tables.items()}
        self.cached = CachedTables(columns, cache, lambda name: f"{self._tables[name].view.id} {id(self)}")
        self._waits = True
        weakref.finalize(self, self._listener.stopping.set)

    @property
    def names(self) -> Collection[str]:
        return self._tables

    def refresh(self) -> None:
        if self._waits:  # The first batch may come before the thread's first check.
            self._waits = False
            self._listener.has_vouched.wait(ROW_TIMEOUT_S)
        for name, table in self._tables.items():
            if table.waiting or table.has_missed:
                with self._listener.lock:
                    waiting, has_missed, table.waiting, table.has_missed = table.waiting, table.has_missed, {}, False
                if has_missed:
                    self.cached.drop(name)
                else:
                    self.cached.update(
                        name, {_decode_key(field): _row(table, value) for field, value in waiting.items()}
                    )

    def resolve(self, queries: Sequence[Query], through: Callable[[RowStore], RowStore]) -> Sequence[Rows]:
        for query in queries:
            if (table := self._tables[query.table.name]).valid_until < time.monotonic():
                raise Unavailable(trouble) if (trouble := self._listener.trouble) else table.view.unvouched()
        return self.cached.resolve(queries, through(self))

    def fetch(
        self, wanted: Mapping[str, Sequence[Key]], deadline: float | None = None
    ) -> Mapping[str, Sequence[Row | None]]:
        """The rows from Redis, which must hold all that this process has heard of."""
        reads = {
            self._tables[name]: self._tables[name].view.reads(list(map(_encode, keys))) for name, keys in wanted.items()
        }
        asked = [(table, shard, command) for table, (_, commands) in reads.items() for shard, command in commands]
        with self._listener.lock:
            floors = [Progress(table.origin, table.offsets(shard)) for table, shard, _ in asked]
        replies = self._store.ask([command for *_, command in asked], deadline)
        values: dict[_Followed, list[bytes | None]] = {table: [] for table in reads}
        for (table, _, _), floor, (progress, *found) in zip(asked, floors, replies, strict=True):
            if not read_progress(progress).reaches(floor):
                raise table.view.rewound()
            values[table] += found
        return {
            table.view.table.name: [_row(table, values[table][at]) for at in order.argsort().tolist()]
            for table, (order, _) in reads.items()
        }


def _row(table: _Followed, value: bytes | None) -> Row | None:
    return as_row(table.columns, _decode(value)) if value else None
