"""One process's cache of the rows of live tables.

The writer of a shard publishes each change as it stores it. A thread follows those messages, so a cached row is
replaced with no question to Redis.
"""

import math
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import msgspec

from rankstream.features.columns.keys import Key
from rankstream.features.columns.layouts import Rows, concatenated
from rankstream.features.errors import Stale, Unavailable, brief
from rankstream.features.graph.tables import LiveTable, Query
from rankstream.features.runtime.cached_tables import CachedTables, FetchedRows, WantedRows
from rankstream.features.runtime.row_cache import Row, RowCache
from rankstream.features.runtime.sources import Search, TableReader
from rankstream.features.runtime.versions import versioned_columns
from rankstream.ranking.formats.rows import as_row
from rankstream.stream.live.live_vectors import LiveVectors
from rankstream.stream.live.table_view import Announcement, Entry, decode_entries, row_field, table_view
from rankstream.stream.live.views import (
    PROGRESS,
    SHARDS,
    Position,
    RowsRead,
    Watermark,
    covers,
    furthest,
    never_loaded,
    read_position,
)
from rankstream.stream.stores.redis import RedisStore
from rankstream.stream.stores.redis_client import ROW_TIMEOUT_S

_MOST_WAITING = 50_000
"""With more changes than this between two batches, a process drops the table's rows instead."""
_CHECK_S, _RETRY_S = 0.5, 0.05
_PATIENT_CHECKS = 3
"""For so many checks in a row, a change that the watermark covers may still be on its way."""

SearchedColumns = Mapping[str, Collection[str]]
"""The columns whose vectors are searched, by table."""

_decode_announcement = msgspec.msgpack.Decoder(Announcement).decode


class _HeardTable:
    """What one process has heard of one table. Its thread and its batches share it under a lock."""

    def __init__(self, store: RedisStore, table: LiveTable) -> None:
        self.name, self.view, self.columns = table.name, table_view(store, table), versioned_columns(table)
        self.watermark: Watermark | None = None
        """The last watermark that it has heard of all the changes of."""
        self.current_until_s = 0.0
        self.offsets: list[tuple[int, ...]] = [()] * SHARDS
        """The offsets that each shard's cached rows are from."""
        self.waiting: dict[Key, Entry] = {}
        self.has_missed = False
        """Whether the cached rows must be dropped."""
        self.vectors: LiveVectors | None = None

    def hear(self, announcement: Announcement) -> None:
        """Take one write. A shard that is being rebuilt repeats old changes, which must not replace newer rows."""
        heard = self.offsets[announcement.shard]
        is_of_this_generation = self.watermark and announcement.generation == self.watermark.generation
        if not is_of_this_generation or covers(heard, announcement.offsets):
            return
        is_next = covers(heard, announcement.offsets_before) and covers(announcement.offsets_before, heard)
        self.offsets[announcement.shard] = furthest(heard, announcement.offsets)
        self.waiting.update(announcement.winners)
        if self.vectors:
            self.vectors.note(announcement.winners)
        if not is_next:
            self._note_missed()
        elif len(self.waiting) > _MOST_WAITING:
            self.waiting, self.has_missed = {}, True

    def _note_missed(self) -> None:
        self.waiting, self.has_missed = {}, True
        if self.vectors:
            self.vectors.rescan()

    def skip_to(self, watermark: Watermark, shards: Sequence[Position]) -> None:
        """Go on from where the shards are now, and drop the cached rows unless nothing was missed."""
        is_same_generation = self.watermark is not None and self.watermark.generation == watermark.generation
        heard = self.offsets if is_same_generation else [()] * SHARDS
        stored = [shard.offsets if shard.generation == watermark.generation else () for shard in shards]
        self.offsets = [furthest(watermark.offsets, *both) for both in zip(heard, stored, strict=True)]
        if not is_same_generation or not all(map(covers, heard, self.offsets)):
            self._note_missed()
        self.watermark = watermark
        self.current_until_s = self.current_until_s if is_same_generation else 0.0

    def has_heard(self, watermark: Watermark) -> bool:
        """Whether it has heard of every change that a watermark of its generation covers."""
        return all(covers(offsets, watermark.offsets) for offsets in self.offsets)


class _Listener:
    """The thread that follows the changes to some tables, and checks them against the watermarks."""

    def __init__(self, store: RedisStore, tables: Sequence[LiveTable], searched: SearchedColumns) -> None:
        self.tables = {table.id: _HeardTable(store, table) for table in tables}
        self.lock, self.stopping, self.has_checked = threading.Lock(), threading.Event(), threading.Event()
        self.last_error: str | None = None
        self._store = store
        for table in (table for table in tables if table.name in searched):
            heard = self.tables[table.id]
            heard.vectors = LiveVectors(heard.view, table, searched[table.name], self.stopping)
        threading.Thread(target=self._run, name="rankstream-live-tables", daemon=True).start()

    def _run(self) -> None:
        channels = [table.view.channel for table in self.tables.values()]
        while not self.stopping.is_set():
            try:
                with self._store.subscription(channels) as receive:
                    self._check(may_have_missed=True)
                    self._follow(receive)
            except Unavailable as error:
                self.last_error = str(error)
                self.stopping.wait(4 * _RETRY_S)

    def _follow(self, receive: Callable[[float], bytes | None]) -> None:
        """Apply published changes. Return, so that the caller subscribes again, if some were missed."""
        check_due_s, failed_checks = 0.0, 0
        while not self.stopping.is_set() and failed_checks < _PATIENT_CHECKS:
            message = receive(max(0, check_due_s - time.monotonic()))
            if message:
                self._hear(message)
            if time.monotonic() >= check_due_s:
                has_heard_all = self._check()
                failed_checks = 0 if has_heard_all or message else failed_checks + 1
                is_settled = all(self._is_settled(table) for table in self.tables.values())
                check_due_s = time.monotonic() + (_CHECK_S if is_settled else _RETRY_S)

    def _is_settled(self, table: _HeardTable) -> bool:
        return table.current_until_s > time.monotonic() + _CHECK_S and bool(
            table.watermark and table.watermark.is_loaded
        )

    def _hear(self, message: bytes) -> None:
        try:
            announcement = _decode_announcement(message)
        except (msgspec.DecodeError, UnicodeError):
            return
        if announcement.view in self.tables and 0 <= announcement.shard < SHARDS:
            with self.lock:
                self.tables[announcement.view].hear(announcement)

    def _check(self, may_have_missed: bool = False) -> bool:
        """Take up each table's watermark, and say whether it has heard of all that they cover."""
        has_heard_all = all([self._check_table(table, may_have_missed) for table in self.tables.values()])  # noqa: C419
        self.last_error = None
        if all(table.watermark for table in self.tables.values()):
            self.has_checked.set()
        return has_heard_all

    def _check_table(self, table: _HeardTable, may_have_missed: bool) -> bool:
        asked_s = time.monotonic()
        confirmation = table.view.confirmation()
        if confirmation is None:
            return True
        watermark = confirmation.watermark
        if may_have_missed or table.watermark is None or table.watermark.generation != watermark.generation:
            shards = self._store.run([("HGET", key, PROGRESS) for key in table.view.keys])
            with self.lock:
                table.skip_to(watermark, list(map(read_position, shards)))
        with self.lock:
            if not table.has_heard(watermark):
                return False
            table.watermark = watermark
            table.current_until_s = max(table.current_until_s, asked_s + confirmation.current_for_s)
        return True


class RedisLiveTables(CachedTables):
    """The live tables in Redis, for one thread."""

    def __init__(
        self,
        store: RedisStore,
        tables: Sequence[LiveTable],
        cache: RowCache | None = None,
        searched: SearchedColumns | None = None,
    ) -> None:
        self._store, self._listener = store, _Listener(store, tables, searched or {})
        self._tables = {table.name: self._listener.tables[table.id] for table in tables}
        columns = {name: table.columns for name, table in self._tables.items()}
        super().__init__(columns, cache, lambda name: f"{self._tables[name].view.id} {id(self)}")
        self._rejections: dict[str, dict[Key, str]] = {name: {} for name in self._tables}
        """The reason that each stale key's latest record could not be applied, by table."""
        self._watermarks: dict[str, tuple[Watermark | None, float]] = {}
        """Each table's watermark and the time until which that is current, as of the batch's start."""
        self._is_first_batch = True
        weakref.finalize(self, self._listener.stopping.set)

    def wait_for_indexes(self) -> None:
        """Wait until the vectors that are searched have been read, for as long as that makes progress."""
        for table in self._tables.values():
            if table.vectors:
                table.vectors.wait_until_built()

    def vector_search(self, table: str, column: str, reader: TableReader, request: int) -> Search:
        vectors, (watermark, _) = self._tables[table].vectors, self._watermarks[table]
        if not (vectors and watermark and vectors.indexes):
            raise Stale(f"the vectors of live table {table!r} have not been read yet")
        behind_s = time.monotonic() - (vectors.behind_since_s or math.inf)
        if behind_s > watermark.max_staleness_s:
            reader.stale[request] = f"the index of live table {table!r} is stale: it is {behind_s:.0f} s behind"
        return vectors.indexes[column].search

    def _refresh(self) -> None:
        """Take up the changes that have arrived."""
        if self._is_first_batch:  # It may come before the thread's first check.
            self._is_first_batch = False
            self._listener.has_checked.wait(ROW_TIMEOUT_S)
            self.wait_for_indexes()
        for name, table in self._tables.items():
            with self._listener.lock:
                self._watermarks[name] = table.watermark, table.current_until_s
                waiting, has_missed = table.waiting, table.has_missed
                table.waiting, table.has_missed = {}, False
            if has_missed:
                self.drop(name)
                self._rejections[name].clear()
            elif waiting:
                self.update(name, {key: self._row(table, key, entry) for key, entry in waiting.items()})

    def resolve(self, queries: Sequence[Query], reader: TableReader) -> Sequence[Rows]:
        is_first_lookup = reader.versioned_rows.keys().isdisjoint(self._tables)
        if is_first_lookup:
            self._refresh()
        for query in queries:
            self._check_readable(self._tables[query.table.name], reader)
        results = super().resolve(queries, reader)
        reader.note_versions(queries, results)
        for query in queries:
            reader.stale.update(self._stale_requests(query))
        return results

    def _check_readable(self, table: _HeardTable, reader: TableReader) -> None:
        watermark, _ = self._watermarks[table.name]
        if watermark is None:
            last_error = self._listener.last_error
            raise Unavailable(last_error) if last_error else table.view.unknown_error()
        if not watermark.is_loaded and table.name in reader.filled_tables:
            raise Unavailable(never_loaded(table.name))

    def _stale_requests(self, query: Query) -> dict[int, str]:
        """The requests for which a query gave only the last known rows, each with the reason."""
        table, rejections = self._tables[query.table.name], self._rejections[query.table.name]
        watermark, current_until_s = self._watermarks[table.name]
        if watermark and current_until_s < time.monotonic():
            reason = table.view.why_stale(watermark)
            return {request: reason for request, key in _askers(query) if key is not None}
        if not rejections or rejections.keys().isdisjoint(query.keys):
            return {}
        return {
            request: f"row {brief(key)} of {table.view} is stale: {rejections[key]}"
            for request, key in _askers(query)
            if key in rejections
        }

    def fetch(self, wanted: WantedRows, deadline: float | None = None) -> FetchedRows:
        """The rows from Redis, which must hold all that this process has heard of."""
        tables = [self._tables[name] for name in wanted]
        reads = [table.view.read_of(list(map(row_field, wanted[table.name]))) for table in tables]
        heard = list(map(self._heard_positions, tables, reads))
        all_replies = iter(self._store.ask(concatenated(read.commands for read in reads), deadline))
        stored = {}
        for table, read, positions in zip(tables, reads, heard, strict=True):
            replies = list(islice(all_replies, len(read.commands)))
            for reply, position in zip(replies, positions, strict=True):
                if not read_position(reply[0]).reaches(position):
                    raise table.view.unknown_error()
            stored[table.name] = read.values(replies).tolist()
        rows = {}
        for name, keys in wanted.items():
            winners = (decode_entries(value)[0] if value else None for value in stored[name])
            rows[name] = [self._row(self._tables[name], *pair) for pair in zip(keys, winners, strict=True)]
        return rows

    def _heard_positions(self, table: _HeardTable, read: RowsRead) -> list[Position]:
        """How far this process has heard each shard of a read come."""
        with self._listener.lock:
            generation = table.watermark.generation if table.watermark else 0
            return [Position(generation, table.offsets[shard]) for shard in read.shards]

    def _row(self, table: _HeardTable, key: Key, winner: Entry | None) -> Row | None:
        """The row of a key's winning entry. It notes whether the key is stale."""
        rejections = self._rejections[table.name]
        if winner and winner.rejection:
            rejections[key] = winner.rejection
        elif rejections:
            rejections.pop(key, None)
        return as_row(table.columns, winner.cells) if winner and winner.cells else None


def _askers(query: Query) -> Iterator[tuple[int, Any]]:
    """Each key of a query, after the position of the request that asks for it."""
    return zip(query.requests().tolist(), query.keys, strict=True)
