"""The counting of a server that has no Kafka, which writes each event straight to Redis."""

import threading
import time
import uuid
from collections.abc import Mapping, Sequence
from functools import partial

from msgspec.structs import replace

from rankstream.features.counting import Occurrence
from rankstream.features.errors import Unavailable
from rankstream.ranking.clock import unix_ms
from rankstream.ranking.counters.event_join import EventJoin
from rankstream.ranking.counters.rows import Forgotten
from rankstream.ranking.messages.feedback import Feedback, Served, Windows
from rankstream.stream.live.backfills import Backfills, lacking_backfills
from rankstream.stream.live.counter_batch import CounterBatch
from rankstream.stream.live.counter_recovery import lost_shards, restore_with_no_topic
from rankstream.stream.live.counter_upkeep import drop_closed_gaps, finish, sweep, take_over_first_release
from rankstream.stream.live.counter_view import Counter, CounterProgress, CounterShards, with_gap
from rankstream.stream.live.follower import Writer
from rankstream.stream.live.forgotten import noted_forgotten
from rankstream.stream.live.freshness import Freshness
from rankstream.stream.live.join_store import temporary_database
from rankstream.stream.live.leaders import LeaderPublisher
from rankstream.stream.live.topic_ends import Sample
from rankstream.stream.live.views import Gap, Shards

_MOST_UNWRITTEN = 100_000
_EXPIRE_EVERY = 1_000
_DAY_MS = 86_400_000
_AFTER_ANY_OFFSET = 2**62


class DirectCounting:
    """A thread-safe writer of events and responses to some counters."""

    def __init__(self, counters: Sequence[Counter], windows: Windows, forgotten: Forgotten) -> None:
        self._counters, self._windows, self._forgotten = counters, windows, forgotten
        self._join = EventJoin(temporary_database(), windows, forgotten)
        self._scrubbed = Forgotten()
        self._unwritten: list[Occurrence] = []
        self._attempt: list[Occurrence] = []
        """The occurrences that Redis may have taken in part. They go again as they were."""
        self._attempt_ms = self._dropped_ms = self._records = 0
        self.name, self._lock = uuid.uuid4().hex[:12], threading.Lock()

    def add(self, record: Served | Feedback) -> None:
        """Count one record. If that raises `Unavailable`, it is tried again with the next, so a repeat is harmless."""
        with self._lock:
            self._records += 1
            if isinstance(record, Feedback):
                record = record.identified(self.name, self._records)
            self._unwritten += self._join.add(0, self._records, unix_ms(), record)
            if len(self._unwritten) > _MOST_UNWRITTEN:
                del self._unwritten[: _MOST_UNWRITTEN // 10]
                self.note_dropped()
            if self._records % _EXPIRE_EVERY == 0:
                self._join.expire(0, unix_ms() - self._windows.longest_ms)
            self._write_all()

    def note_dropped(self) -> None:
        """Note that a record could not be counted, so that the next write leaves a gap."""
        self._dropped_ms = unix_ms()

    def catch_up(self) -> None:
        """Write what an outage has held up, and remove newly forgotten users from the join."""
        with self._lock:
            forgotten = Forgotten(self._forgotten)
            finish(self._join.forget([user for user, _ in forgotten.items() - self._scrubbed.items()]))
            self._scrubbed = forgotten
            self._write_all()

    def _write_all(self) -> None:
        while self._attempt or self._unwritten:
            if not self._attempt:
                self._attempt, self._unwritten = self._unwritten, []
                self._attempt_ms = max(self._attempt_ms + 1, unix_ms())
            for counter in self._counters:
                self._write(CounterShards(counter, Shards(counter.view, CounterProgress), self._forgotten))
            self._attempt, self._dropped_ms = [], 0

    def _write(self, counter: CounterShards) -> None:
        if lost_shards(counter):
            raise Unavailable(str(counter.counter.view.unknown_error()))
        batch = CounterBatch(counter, self._windows, max(1, len(counter.shards.offsets)), lost_until_ms={})
        for occurrence in self._attempt:
            batch.add(occurrence, 0, _AFTER_ANY_OFFSET)
        counter.add(batch.rows(), partial(self._advance, batch), [0] if batch.has_facts or self._dropped_ms else [])

    def _advance(self, batch: CounterBatch, shard: int, progress: CounterProgress) -> CounterProgress | None:
        if progress.direct_writes.get(self.name, 0) >= self._attempt_ms:
            return None
        recent = {name: at for name, at in progress.direct_writes.items() if at > self._attempt_ms - _DAY_MS}
        progress = replace(progress, direct_writes=recent | {self.name: self._attempt_ms})
        if self._dropped_ms:
            progress = with_gap(progress, Gap("lost", progress.deployed_ms, self._dropped_ms))
        return batch.with_facts(progress) if shard == 0 else progress


class DirectWriter(Writer):
    """The `Writer` of such a server, which does all but the counting."""

    is_caught_up = True

    def __init__(
        self,
        counters: Mapping[str, Counter],
        counting: DirectCounting,
        backfills: Backfills,
        forgotten: Forgotten,
        leased: Mapping[Freshness, Shards[CounterProgress]],
        sample: Sample,
    ) -> None:
        self._counting, self._backfills, self._forgotten = counting, backfills, forgotten
        self._store = next(iter(counters.values())).view.store
        self._counters = {
            freshness: CounterShards(counters[freshness.view.id], shards, forgotten)
            for freshness, shards in leased.items()
        }
        self._leaders = {counter: LeaderPublisher(counter) for counter in self._counters.values()}
        forgotten.update(noted_forgotten(self._store))
        for counter in self._counters.values():
            restore_with_no_topic(counter)

    def work(self, timeout_s: float) -> None:
        time.sleep(timeout_s)

    def settle(self, sample: Sample) -> None:
        self._forgotten.update(noted_forgotten(self._store))
        self._counting.catch_up()
        for freshness, counter in self._counters.items():
            wanted = self._backfills.wanted(counter.table.id)
            for backfill in lacking_backfills(counter, wanted):
                finish(self._backfills.merge(backfill, counter))
            take_over_first_release(counter)
            drop_closed_gaps(counter)
            finish(sweep(counter, forgotten_offset=0))
            finish(self._leaders[counter].publish_if_due())
            finish(self._leaders[counter].publish_if_changed())
            freshness.shards = counter.shards
            freshness.publish_watermark(
                {backfill.algorithm: backfill.trained_ms for backfill in wanted}, is_loaded=True
            )

    def close(self, is_orderly: bool) -> None:
        pass
