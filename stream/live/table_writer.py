"""The writer of a live table, which applies its topic's records to its shards."""

import logging
import time
from collections import defaultdict
from collections.abc import Sequence
from itertools import islice

import msgspec
from msgspec.structs import astuple, replace

from rankstream.features.errors import brief
from rankstream.features.graph.tables import LiveTable
from rankstream.ranking.clock import unix_ms
from rankstream.ranking.formats.row_keys import EMPTY_MARK
from rankstream.ranking.formats.rows import RowDecoder
from rankstream.ranking.messages.arrivals import TABLES
from rankstream.ranking.messages.errors import InvalidMessage
from rankstream.ranking.messages.problems import problem
from rankstream.stream.kafka.cluster import Kafka
from rankstream.stream.kafka.output_producer import OutputProducer
from rankstream.stream.kafka.records import Message
from rankstream.stream.live.cursor import BATCH_SIZE, Cursor, Diverged
from rankstream.stream.live.follower import Restart, Writer, is_shorter
from rankstream.stream.live.freshness import Freshness
from rankstream.stream.live.table_records import read_record
from rankstream.stream.live.table_view import (
    Announcement,
    Census,
    Change,
    Entry,
    TableProgress,
    decode_entries,
    encode_entries,
    kinds_of,
    row_field,
    table_facts,
    with_change,
)
from rankstream.stream.live.topic_ends import Sample
from rankstream.stream.live.views import SHARDS, Shards, ShardWrite, furthest, new_generation, shard_of
from rankstream.stream.stores.redis_client import FIELDS_A_COMMAND
from rankstream.stream.telemetry.logs import Throttle

log = logging.getLogger(__name__)
_warnings = Throttle(log)

_PAUSE_S = 0.02
"""The least time between two small batches, since a write costs as much as dozens of records."""
_LEAST_RETENTION_MS = 3_000
"""A writer that keeps up is confirmed more often than this, so it never takes itself for having been away."""
_REFRESH_MS = 60_000
"""How often an idle shard records that it is still current, and the topic's settings are read."""
_DAY_MS = 86_400_000
_LONGEST_REJECTION = 300


class TableWriter(Writer):
    """The `Writer` of one live table."""

    is_caught_up = True

    def __init__(
        self,
        kafka: Kafka,
        dead_letters: OutputProducer,
        table: LiveTable,
        freshness: Freshness,
        shards: Shards[TableProgress],
        sample: Sample,
    ) -> None:
        self._kafka, self._dead_letters, self._table = kafka, dead_letters, table
        self._freshness, self._shards, self._topic_id = freshness, shards, sample.topic_id
        self._topic, self._decoder = kafka.settings.topic(TABLES + table.name), RowDecoder(table)
        self._read_retention()
        self._reported = furthest(freshness.furthest_offsets.get(sample.topic_id, ()), [0] * len(sample.ends))
        self._written_s = 0.0
        if any(shard.generation and shard.topic_id != sample.topic_id for shard in shards.progress):
            self._start_over("was made anew")
        elif is_shorter(sample, shards):
            self._start_over("has lost records")
        self._replace_lost_shards()
        self._cursor = Cursor(kafka, self._topic, furthest(shards.offsets, [0] * len(sample.ends)), shards.progress)

    def work(self, timeout_s: float) -> None:
        messages = self._take(timeout_s)
        if not messages:
            return
        pause_s = self._written_s + _PAUSE_S - time.monotonic()
        if len(messages) < BATCH_SIZE and pause_s > 0:
            time.sleep(pause_s)
            messages += self._take(0)
        self._written_s = time.monotonic()
        self._apply([self._change_of(message) for message in messages])

    def settle(self, sample: Sample) -> None:
        if not self._cursor.is_verified:
            return
        self._shards.write({shard: self._shard_write(shard, {}) for shard in range(SHARDS) if self._is_behind(shard)})
        self._freshness.publish_watermark({}, table_facts(self._shards.progress).is_loaded)
        if unix_ms() - self._retention_read_ms > _REFRESH_MS:
            self._read_retention()
            self._drop_old_deletes()

    def close(self, is_orderly: bool) -> None:
        self._cursor.close()

    def _read_retention(self) -> None:
        self._retention_ms = max(_LEAST_RETENTION_MS, self._kafka.tombstone_retention_ms(self._topic))
        self._retention_read_ms = unix_ms()

    def _start_over(self, cause: str) -> None:
        """Empty every shard, under a generation that readers do not take until it is confirmed."""
        log.warning("%s %s, so %s is built again", self._topic, cause, self._shards.view)
        self._freshness.furthest_offsets, self._reported = {}, (0,) * len(self._reported)
        empty = TableProgress(generation=new_generation(self._shards.progress), topic_id=self._topic_id)
        self._shards.write({shard: ShardWrite(empty, clears=True) for shard in range(SHARDS)})

    def _replace_lost_shards(self) -> None:
        shards = self._shards
        empty = TableProgress(generation=shards.generation or new_generation(shards.progress), topic_id=self._topic_id)
        lost = [shard for shard in range(SHARDS) if shards.progress[shard].generation != empty.generation]
        shards.write({shard: ShardWrite(empty, clears=True) for shard in lost})

    def _take(self, timeout_s: float) -> list[Message]:
        try:
            messages = self._cursor.take(timeout_s)
        except Diverged:
            self._start_over("no longer has the records that were read last")
            raise Restart from None
        if self._cursor.skipped and any(map(self._may_have_missed_deletes, self._shards.progress)):
            self._start_over("may have dropped deletes before they were read")
            raise Restart
        return messages

    def _may_have_missed_deletes(self, shard: TableProgress) -> bool:
        """Whether the offsets that had no record are new to a shard that has been behind for too long."""
        if not shard.current_ms or unix_ms() - self._current_ms(shard) < self._retention_ms:
            return False
        offsets = furthest(shard.offsets, [0] * len(self._cursor.offsets))
        return any(offsets[partition] < skipped.stop for partition, skipped in self._cursor.skipped.items())

    def _current_ms(self, shard: TableProgress) -> int:
        """The latest time at which a shard is known to have had the whole topic."""
        confirmed = self._freshness.confirmed
        if confirmed and shard.has_read(confirmed.ends):
            return max(shard.current_ms, round(confirmed.time_s * 1000))
        return shard.current_ms

    def _is_behind(self, shard: int) -> bool:
        progress = self._shards.progress[shard]
        return (
            not progress.has_read(self._cursor.offsets)
            or self._current_ms(progress) > progress.current_ms + _REFRESH_MS
        )

    def _change_of(self, message: Message) -> Change:
        spelling, partition, offset = message.key(), message.partition(), message.offset()
        time_ms = message.timestamp()[1]
        if spelling == EMPTY_MARK and message.value() is None:
            return Change(EMPTY_MARK.decode(), row_field(spelling), partition, offset, time_ms, None, None)
        key, row, error = read_record(self._kafka.schemas, message, self._table.key)
        cells = None
        if row is not None:
            try:
                cells = self._decoder.cells(row)
            except InvalidMessage as misfit:
                error = misfit
        if error and offset >= self._reported[partition]:
            self._reject(message, key, error)
        # A delete also clears the record of a key that cannot be read.
        rejection = problem("", error).message[:_LONGEST_REJECTION] if error and message.value() is not None else None
        field = row_field(spelling if key is None else key)
        return Change(key, field, partition, offset, time_ms, cells, rejection)

    def _reject(self, message: Message, key: object, error: InvalidMessage) -> None:
        _warnings.warning("invalid_row", f"{message.topic()} offset {message.offset()}: {error}")
        subject = "a row" if key is None else f"row {brief(key)}"
        self._dead_letters.reject(message, problem("invalid_row", f"{subject} of {self._table.name}: {error}"))

    def _apply(self, changes: Sequence[Change]) -> None:
        zeros = [0] * len(self._cursor.offsets)
        offsets = [furthest(progress.offsets, zeros) for progress in self._shards.progress]
        by_shard: dict[int, dict[bytes, list[Change]]] = defaultdict(lambda: defaultdict(list))
        for change in changes:
            shard = shard_of(change.field)
            if change.offset >= offsets[shard][change.partition]:
                by_shard[shard][change.field].append(change)
        stored = self._shards.read([field for by_field in by_shard.values() for field in by_field])
        writes = {}
        for shard, by_field in by_shard.items():
            updates = {field: (stored[field], of_key) for field, of_key in by_field.items()}
            writes[shard] = self._shard_write(shard, updates)
        self._shards.write(writes)

    def _shard_write(
        self, shard: int, updates: dict[bytes, tuple[bytes | None, list[Change]]]
    ) -> ShardWrite[TableProgress]:
        """The write that brings a shard up to the cursor. `updates` has each key's stored value and its new records."""
        before = self._shards.progress[shard]
        upserts, winners, kinds_before, kinds_after = {}, [], [], []
        last_rejection = before.last_rejection
        for field, (value, changes) in updates.items():
            entries: list[Entry] = decode_entries(value) if value else []
            kinds_before.append(kinds_of(entries))
            for change in changes:
                entries = with_change(entries, change, self._decoder.names)
            kinds_after.append(kinds_of(entries))
            upserts[field] = encode_entries(entries)
            last_rejection = entries[0].rejection or last_rejection
            if change.key is not None:
                winners.append((change.key, entries[0]))
        census = _recounted(before.census, kinds_before, kinds_after)
        progress = replace(
            self._cursor.advanced(before),
            current_ms=self._current_ms(before),
            census=census,
            has_had_key=before.has_had_key or bool(winners),
            last_rejection=last_rejection if census.rejected else "",
        )
        announcement = Announcement(
            self._shards.view.id, shard, before.generation, before.offsets, progress.offsets, winners
        )
        return ShardWrite(progress, upserts, message=msgspec.msgpack.encode(announcement))

    def _drop_old_deletes(self) -> None:
        """In one shard that is due, forget the deletes that the topic has dropped too."""
        oldest_ms = unix_ms() - max(self._retention_ms, _DAY_MS)
        for shard, progress in enumerate(self._shards.progress):
            if progress.census.deletes and max(progress.swept_ms, progress.generation) < unix_ms() - _DAY_MS:
                rows = ((field, decode_entries(value)) for field, value in self._shards.view.rows(shard))
                old = {field for field, entries in rows if _is_old_delete(entries, oldest_ms)}
                fields = list(islice(old, 100 * FIELDS_A_COMMAND))
                census = replace(progress.census, deletes=progress.census.deletes - len(fields))
                swept_ms = unix_ms() if len(fields) == len(old) else progress.swept_ms
                self._shards.write(
                    {shard: ShardWrite(replace(progress, census=census, swept_ms=swept_ms), deletions=fields)}
                )
                return


def _is_old_delete(entries: Sequence[Entry], oldest_ms: int) -> bool:
    return all(entry.is_delete and entry.time_ms < oldest_ms for entry in entries)


def _recounted(census: Census, before: Sequence[Sequence[bool]], after: Sequence[Sequence[bool]]) -> Census:
    """A census after some keys have changed from being of some kinds to being of others."""
    if not before:
        return census
    gone, come = (map(sum, zip(*kinds, strict=True)) for kinds in (before, after))
    return Census(*(count - less + more for count, less, more in zip(astuple(census), gone, come, strict=True)))
