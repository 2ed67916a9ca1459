"""The writer of counters, which joins the records of the events topic and adds them to the counters that it leases."""

import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from msgspec.structs import replace

from rankstream.features.errors import RankstreamError, Unavailable
from rankstream.features.graph.counters import RESPONSE
from rankstream.ranking.clock import unix_ms
from rankstream.ranking.counters.event_join import read_joinable
from rankstream.ranking.counters.rows import Forgotten
from rankstream.stream.kafka.cluster import Kafka
from rankstream.stream.kafka.records import Message, arrival_ms
from rankstream.stream.live.backfills import Backfill, Backfills, lacking_backfills
from rankstream.stream.live.checkpoints import Checkpoints
from rankstream.stream.live.counter_batch import CounterBatch
from rankstream.stream.live.counter_recovery import Recovery, lost_shards, note_divergence
from rankstream.stream.live.counter_upkeep import Saver, drop_closed_gaps, finish, sweep, take_over_first_release
from rankstream.stream.live.counter_view import Counter, CounterProgress, CounterShards, with_gap
from rankstream.stream.live.cursor import BATCH_SIZE, Cursor, Diverged
from rankstream.stream.live.event_topic import EventTopic
from rankstream.stream.live.follower import Restart, Writer
from rankstream.stream.live.freshness import Freshness
from rankstream.stream.live.join_store import JoinStore
from rankstream.stream.live.leaders import LeaderPublisher
from rankstream.stream.live.topic_ends import Sample
from rankstream.stream.live.views import SHARDS, Gap, Shards, covers, earliest, furthest

_PAUSE_S = 0.02
"""The least time between two small writes, since one costs as much as dozens of records."""
_LONGEST_BATCH_S, _UPKEEP_STEP_S, _LAST_SAVE_S = 1.0, 0.05, 10.0
_REFRESH_MS = 60_000


class SilentWorkers(NamedTuple):
    """The algorithms of the running workers that report no responses, since no counter of theirs needs those."""

    algorithms: frozenset[str] = frozenset()
    answering: frozenset[str] = frozenset()
    """Those of the workers that have answered a request since they were last looked at."""


@dataclass(frozen=True)
class Counting:
    """What a worker's writers of counters share, one after another."""

    kafka: Kafka
    counters: Mapping[str, Counter]
    forgotten: Forgotten
    join_store: JoinStore
    checkpoints: Checkpoints
    backfills: Backfills
    silent_workers: Callable[[], SilentWorkers]
    knows_packages: threading.Event
    """An event that is set once the backfills that the worker starts with are wanted."""


class CounterWriter(Writer):
    """The `Writer` of counters. With no lease, it only keeps the join current."""

    def __init__(self, counting: Counting, leased: Mapping[Freshness, Shards[CounterProgress]], sample: Sample) -> None:
        self.is_caught_up = False
        self._counting, self._sample, self._join_store = counting, sample, counting.join_store
        self._counters = {
            freshness: CounterShards(counting.counters[freshness.view.id], shards, counting.forgotten)
            for freshness, shards in leased.items()
        }
        # A counter that starts from nothing may have a backfill to start from.
        self._is_waiting = not counting.knows_packages.is_set() and any(map(lost_shards, self._counters.values()))
        if self._is_waiting:
            self._counters = {}
        self._savers = [Saver(counter, counting.checkpoints) for counter in self._counters.values()]
        self._leaders = {counter: LeaderPublisher(counter) for counter in self._counters.values()}
        self._upkeep: Iterator[None] | None = None
        self._publishing: Iterator[None] | None = None
        """The publishing of leaders, which must not wait behind a checkpoint."""
        self._unfinished: dict[CounterShards, list[Backfill]] = {counter: [] for counter in self._counters.values()}
        """The backfills that readers do not require yet, since they are not both merged and saved."""
        self._latest_arrivals_ms: dict[int, int] = {}
        self._is_filling_join = False
        self._written_s = time.monotonic()
        with ExitStack() as connections, self._using_disk():
            self._topic = connections.enter_context(closing(EventTopic(counting.kafka, sample)))
            self._cursor = connections.enter_context(closing(self._open_cursor()))
            self._connections = connections.pop_all()
        self._new_batches()

    def work(self, timeout_s: float) -> None:
        with self._using_disk():
            count = self._count(0 if self._upkeep or self._publishing else timeout_s)
            pause_s = self._written_s + _PAUSE_S - time.monotonic()
            if 0 < count < BATCH_SIZE and pause_s > 0:
                time.sleep(pause_s)
                count += self._count(0)
            is_backlog = (
                not covers(self._cursor.offsets, self._cursor.stop_offsets or self._sample.ends) or count >= BATCH_SIZE
            )
            is_overdue = time.monotonic() - self._written_s > _LONGEST_BATCH_S
            if self._has_unwritten and (not is_backlog or is_overdue or any(b.is_full for b in self._batches.values())):
                self._write()
            if self._cursor.stop_offsets and covers(self._cursor.offsets, self._cursor.stop_offsets):
                self._pass_stop()
            self._publishing = _go_on_with(self._publishing)
            self._upkeep = _go_on_with(self._upkeep)

    def settle(self, sample: Sample) -> None:
        self._sample = sample
        self.is_caught_up |= covers(self._cursor.offsets, self._topic.ends)
        if self._is_waiting and self._counting.knows_packages.is_set():
            raise Restart
        if not sample.upstream_lag > BATCH_SIZE:  # Feedback that is far behind still needs its responses.
            with self._using_disk():
                for partition, time_ms in self._latest_arrivals_ms.items():
                    self._join_store.expire(partition, time_ms)
        if self._cursor.is_verified:
            self._write(is_whole=True)
            self._note_silent_workers()
            for freshness, counter in self._counters.items():
                self._settle_counter(freshness, counter)
            self._new_batches()
            self._upkeep = self._upkeep or self._new_upkeep(sample.forgotten)
            publications = (leaders.publish_if_due() for leaders in self._leaders.values())
            self._publishing = self._publishing or chain.from_iterable(publications)

    def close(self, is_orderly: bool) -> None:
        with self._connections, suppress(RankstreamError):
            if is_orderly and self._cursor.is_verified:
                self._write(is_whole=True)
                deadline_s = time.monotonic() + _LAST_SAVE_S
                for _ in chain.from_iterable(saver.save_if_due(at_once=True) for saver in self._savers):
                    if time.monotonic() > deadline_s:
                        break

    def _pass_stop(self) -> None:
        """Go on to count once the join is filled, or start again at a backfill's end, which merges it."""
        if self._is_filling_join:
            self._is_filling_join = False
            self._cursor.go_on(self._backfill_end)
        else:
            self._write(is_whole=True)
            raise Restart

    def _open_cursor(self) -> Cursor:
        """Recover the counters, and merge the backfills that they have reached. The cursor stops at the next one."""
        counting, topic, stops = self._counting, self._topic, []
        for freshness, counter in self._counters.items():
            wanted, is_serving = counting.backfills.wanted(counter.table.id), freshness.is_current
            generation = 0 if lost_shards(counter) else counter.shards.generation
            Recovery(counter, topic, counting.checkpoints, wanted).run()
            is_serving &= counter.shards.generation == generation
            for backfill in lacking_backfills(counter, wanted):
                end_offsets = self._end_of(backfill)
                if not covers(counter.shards.offsets, end_offsets):
                    stops.append(furthest(end_offsets, counter.shards.offsets))
                    break
                self._unfinished[counter].append(backfill)
                is_new = freshness.published_backfills.get(backfill.algorithm, 0) < backfill.trained_ms
                if not (is_serving and is_new):  # Otherwise it is merged between the batches, and holds none back.
                    finish(counting.backfills.merge(backfill, counter))
        needed = earliest(topic.ends, *(counter.shards.offsets for counter in self._counters.values()))
        shards = [progress for counter in self._counters.values() for progress in counter.progress]
        last_records = shards[0].last_records if shards else {}
        cursor = Cursor(counting.kafka, topic.name, self._join_store.start_offsets(topic, needed, last_records), shards)
        self._backfill_end = min(stops, key=sum, default=None)
        # An event may be in another partition than its response, so the join is whole before anything is counted.
        self._is_filling_join = bool(self._counters) and not covers(cursor.offsets, needed)
        cursor.stop_offsets = needed if self._is_filling_join else self._backfill_end
        return cursor

    def _end_of(self, backfill: Backfill) -> tuple[int, ...]:
        """The offsets at which a backfill's log ends. Merged there, it and the topic add up to the true counts."""
        coverage = backfill.coverage
        if coverage.topic_id == self._topic.id:
            return earliest(coverage.offsets, self._topic.ends)
        return self._topic.offsets_at(coverage.until_ms + 1)

    @contextmanager
    def _using_disk(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            self._join_store.discard()
            raise Unavailable(f"cannot keep the join of events in the folder for temporary files: {error}") from None

    def _new_batches(self) -> None:
        windows, partitions = self._join_store.windows, len(self._topic.ends)
        lost_until_ms = self._join_store.lost_until_ms
        self._batches = {
            counter: CounterBatch(counter, windows, partitions, lost_until_ms) for counter in self._counters.values()
        }
        self._has_unwritten = False

    def _count(self, timeout_s: float) -> int:
        """Join the records that are waiting, add them to the batches, and return how many there were."""
        messages = self._take(timeout_s)
        join, batches, now_ms = self._join_store.join.add, list(self._batches.values()), unix_ms()
        for message in messages:
            partition, offset, value = message.partition(), message.offset(), message.value()
            time_ms = min(arrival_ms(message) or now_ms, now_ms)
            self._latest_arrivals_ms[partition] = time_ms
            record = read_joinable(value)
            if record:
                for occurrence in join(partition, offset, time_ms, record):
                    for batch in batches:
                        batch.add(occurrence, partition, offset)
            elif value is None:  # The feedback consumer has found records gone.
                for counter, batch in self._batches.items():
                    first = counter.progress[0]
                    if time_ms > first.deployed_ms:
                        batch.add_gap(Gap("lost", first.current_ms or first.deployed_ms, time_ms), partition, offset)
        self._join_store.advance(self._cursor.offsets)
        self._has_unwritten |= bool(messages)
        return len(messages)

    def _take(self, timeout_s: float) -> list[Message]:
        try:
            messages = self._cursor.take(timeout_s)
        except Diverged:
            self._join_store.discard()
            for counter in self._counters.values():
                note_divergence(counter, self._topic.id, self._sample.ends)
            raise Restart from None
        if self._cursor.skipped:
            starts = self._topic.starts_now()
            if any(skipped.start < starts[partition] for partition, skipped in self._cursor.skipped.items()):
                raise Restart  # Kafka has deleted records from under the cursor, which recovery notes as a gap.
        return messages

    def _write(self, is_whole: bool = False) -> None:
        """Write the batches. Unless it `is_whole`, the shards that they do not change stay behind."""
        for freshness, counter in self._counters.items():
            batch, confirmed = self._batches[counter], freshness.confirmed
            current_ms = round(confirmed.time_s * 1000) if confirmed else 0

            def advance(
                shard: int, progress: CounterProgress, batch: CounterBatch = batch, current_ms: int = current_ms
            ) -> CounterProgress:
                progress = replace(self._cursor.advanced(progress), current_ms=max(progress.current_ms, current_ms))
                return batch.with_facts(progress) if shard == 0 else progress

            also = [0] if batch.has_facts else []
            if is_whole:
                also += [shard for shard in range(SHARDS) if self._is_behind(counter.progress[shard], current_ms)]
            counter.add(batch.rows(), advance, also)
        self._written_s = time.monotonic()
        self._new_batches()

    def _is_behind(self, progress: CounterProgress, current_ms: int) -> bool:
        return not progress.has_read(self._cursor.offsets) or current_ms > progress.current_ms + _REFRESH_MS

    def _settle_counter(self, freshness: Freshness, counter: CounterShards) -> None:
        wanted = self._counting.backfills.wanted(counter.table.id)
        required = [backfill for backfill in wanted if backfill not in self._unfinished[counter]]
        if lacking_backfills(counter, required) and not self._cursor.stop_offsets:
            raise Restart
        drop_closed_gaps(counter)
        confirmed = freshness.confirmed
        if confirmed:
            take_over_first_release(counter)
            if 0 < max(progress.backfilled_until_ms for progress in counter.progress) < confirmed.time_s * 1000:
                counter.change_progress(lambda progress: replace(progress, backfilled_until_ms=0))
        finish(self._leaders[counter].publish_if_changed())
        freshness.shards = counter.shards
        times_ms = {backfill.algorithm: backfill.trained_ms for backfill in required}
        freshness.publish_watermark(times_ms, is_loaded=True)

    def _note_silent_workers(self) -> None:
        """Such a worker's responses are in the log, and a counter that needs them has a gap."""
        silent = self._counting.silent_workers() if self._counters else SilentWorkers()
        for counter in self._counters.values():
            table, algorithms, now_ms = counter.table, counter.counter.algorithms, unix_ms()
            if silent.algorithms.isdisjoint(algorithms) or not table.needs_responses:
                continue
            first = replace(counter.progress[0], unreported_ms=now_ms)
            if RESPONSE in table.events and not silent.answering.isdisjoint(algorithms):
                first = with_gap(first, Gap("unrecorded", now_ms, now_ms))
            changes = {"unreported_ms": first.unreported_ms, "gaps": first.gaps}
            counter.add((), lambda shard, progress, changes=changes: replace(progress, **changes), [0])  # type: ignore[misc]

    def _new_upkeep(self, forgotten_offset: int) -> Iterator[None]:
        yield from self._join_store.forget()
        for counter, saver in zip(self._counters.values(), self._savers, strict=True):
            yield from sweep(counter, forgotten_offset)
            for backfill in lacking_backfills(counter, self._unfinished[counter]):
                yield from self._counting.backfills.merge(backfill, counter)
            yield from saver.save_if_due(at_once=bool(self._unfinished[counter]))
            self._unfinished[counter] = []


def _go_on_with(steps: Iterator[None] | None) -> Iterator[None] | None:
    """Do some steps of slow work, and return the rest, if there is any."""
    deadline_s = time.monotonic() + _UPKEEP_STEP_S
    for _ in steps or ():
        if time.monotonic() > deadline_s:
            return steps
    return None
