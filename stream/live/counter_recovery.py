"""The recovery of a counter: what a writer does before it reads on, so that the shards and the topic fit together.

A lost shard comes from the latest checkpoint, or else starts from a backfill or from nothing. Whatever the topic no
longer has from there is a gap.
"""

import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress

from msgspec.structs import replace

from rankstream.models.packages.manifest import Coverage
from rankstream.ranking.clock import unix_ms
from rankstream.ranking.counters.rows import decode_row
from rankstream.ranking.messages.feedback import CLOCK_SKEW_MS
from rankstream.stream.live.backfills import Backfill, covers_gap
from rankstream.stream.live.checkpoints import Checkpoint, Checkpoints, StoredRows, Unreadable
from rankstream.stream.live.counter_view import CounterProgress, CounterShards, with_gap
from rankstream.stream.live.event_topic import EventTopic
from rankstream.stream.live.follower import Restart
from rankstream.stream.live.migrations import former_shard
from rankstream.stream.live.views import SHARDS, Gap, ShardWrite, covers, earliest, furthest, new_generation

log = logging.getLogger(__name__)

_UNKNOWN_DEPLOYMENT_MS = 1
"""Where the checkpoints cannot be read, the counter may have been deployed at any time."""


def lost_shards(counter: CounterShards) -> list[int]:
    """The shards that Redis lacks."""
    generation = counter.shards.generation
    return [shard for shard in range(SHARDS) if not generation or counter.progress[shard].generation != generation]


def restore_with_no_topic(counter: CounterShards) -> None:
    """Replace the lost shards of a counter whose only copy was in Redis. Unless it is new, each has a gap."""
    generation = counter.shards.generation or new_generation(counter.progress)
    deployed_ms, now_ms = _deployed_ms(counter, ()), unix_ms()
    empty = CounterProgress(generation=generation, deployed_ms=deployed_ms or now_ms)
    if deployed_ms:
        empty = with_gap(empty, Gap("lost", deployed_ms, now_ms))
    for shard in lost_shards(counter):
        if not _take_over_former_shard(counter, shard, generation):
            counter.shards.write({shard: ShardWrite(empty, clears=True)})
    counter.counter.deployed_ms = _deployed_ms(counter, ())


class Recovery:
    """The recovery of one counter from the events topic."""

    def __init__(
        self, counter: CounterShards, topic: EventTopic, checkpoints: Checkpoints, backfills: Sequence[Backfill]
    ) -> None:
        self._counter, self._topic, self._checkpoints, self._backfills = counter, topic, checkpoints, backfills
        self._now_ms = unix_ms()
        table = counter.table
        self._horizon_ms = self._now_ms - max(table.life_ms, table.window_ms + CLOCK_SKEW_MS)
        """No record from before this time can still count, even if it is dated ahead."""

    def run(self) -> None:
        """Leave every shard at offsets that the topic has."""
        counter, topic = self._counter, self._topic
        if lost_shards(counter):
            self._restore()
            if any(p.topic_id == topic.id and not covers(topic.ends, p.offsets) for p in counter.progress):
                raise Restart  # Another worker may have read on since the topic's ends were asked for.
        counter.counter.deployed_ms = _deployed_ms(counter, ())
        read = [progress for progress in counter.progress if progress.topic_id]
        if any(progress.topic_id != topic.id or not covers(topic.ends, progress.offsets) for progress in read):
            note_divergence(counter, topic.id, topic.ends)
        if not covers(counter.shards.offsets, topic.starts):
            self._note_lost_records()
        self._rebuild_if_that_fills_gap()
        first_offsets = furthest(topic.starts, topic.offsets_at(self._horizon_ms))
        counter.change_progress(
            lambda progress: replace(progress, topic_id=topic.id, offsets=furthest(progress.offsets, first_offsets))
        )

    def _restore(self) -> None:
        counter = self._counter
        generation = counter.shards.generation or new_generation(counter.progress)
        saved = self._checkpoints.of(counter.table.id)
        deployed_ms = _deployed_ms(counter, saved or ()) or (_UNKNOWN_DEPLOYMENT_MS if saved is None else self._now_ms)
        base = self._whole_backfill(deployed_ms)
        empty = CounterProgress(
            generation=generation,
            topic_id=self._topic.id,
            offsets=base.offsets if base else (),
            gaps=(self._unmerged(base),) if base else (),
            deployed_ms=deployed_ms,
        )
        for shard in lost_shards(counter):
            is_restored = any(self._load(checkpoint, shard, generation) for checkpoint in saved or ())
            if not is_restored and not _take_over_former_shard(counter, shard, generation):
                counter.shards.write({shard: ShardWrite(empty, clears=True)})

    def _load(self, checkpoint: Checkpoint, shard: int, generation: int) -> bool:
        with suppress(Unreadable):
            progress = replace(checkpoint.shards[shard].progress, generation=generation)
            _fill(self._counter, shard, self._checkpoints.rows(checkpoint, shard), progress)
            return True
        return False

    def _whole_backfill(self, deployed_ms: int) -> Coverage | None:
        """The latest backfill that has all that counts up to some offsets, from which the topic has all the rest."""
        for backfill in reversed(self._backfills):
            coverage = backfill.coverage
            has_all_before = coverage.is_collected and coverage.since_ms <= max(deployed_ms, self._horizon_ms)
            is_in_topic = covers(coverage.offsets, self._topic.starts) and covers(self._topic.ends, coverage.offsets)
            if has_all_before and coverage.topic_id == self._topic.id and is_in_topic:
                return coverage
        return None

    def _unmerged(self, base: Coverage) -> Gap:
        """What a shard that starts at a backfill's end lacks, until that is merged."""
        return Gap("unmerged", max(base.since_ms, self._horizon_ms), base.until_ms)

    def _note_lost_records(self) -> None:
        """Kafka has deleted records that some shard has not read. They came before the first that it still has."""
        starts = self._topic.starts
        first_times_ms = self._topic.times_around(starts)

        def with_loss(progress: CounterProgress) -> CounterProgress:
            offsets = furthest(progress.offsets, [0] * len(starts))
            lost = [partition for partition, start in enumerate(starts) if offsets[partition] < start]
            end_ms = max((first_times_ms[partition] or self._now_ms for partition in lost), default=0)
            is_from_before_deployment = not progress.offsets and end_ms <= progress.deployed_ms
            if not lost or is_from_before_deployment:
                return progress
            return with_gap(progress, Gap("expired", min(end_ms, progress.current_ms or progress.deployed_ms), end_ms))

        self._counter.change_progress(with_loss)

    def _rebuild_if_that_fills_gap(self) -> None:
        """Start again from a backfill, which the writer then merges, if the result lacks less."""
        counter = self._counter
        gaps = {gap for progress in counter.progress for gap in progress.gaps if gap.cause != "unmerged"}
        base = self._whole_backfill(counter.counter.deployed_ms) if gaps else None
        if not base:
            return
        left = [gap for gap in gaps if gap.cause != "expired" and not covers_gap(base, gap)]
        would_lose_counts = any(gap.cause == "lost" for gap in left)
        if would_lose_counts or len(left) == len(gaps):
            return
        log.warning("%s is built again from a backfill, which has what it lacked", counter.counter.view)
        empty = CounterProgress(
            generation=new_generation(counter.progress),
            topic_id=self._topic.id,
            offsets=base.offsets,
            gaps=(*left, self._unmerged(base)),
            deployed_ms=counter.counter.deployed_ms,
        )
        counter.shards.write({shard: ShardWrite(empty, clears=True) for shard in range(SHARDS)})


def note_divergence(counter: CounterShards, topic_id: str, ends: Sequence[int]) -> None:
    """Go on after a topic was made anew or has lost its last records. The counts stay, with a gap."""
    generation, now_ms = new_generation(counter.progress), unix_ms()

    def diverged(progress: CounterProgress) -> CounterProgress:
        offsets = earliest(progress.offsets, ends) if progress.topic_id == topic_id else ()
        progress = replace(progress, generation=generation, topic_id=topic_id, offsets=offsets, last_records={})
        return with_gap(progress, Gap("lost", progress.current_ms or progress.deployed_ms, now_ms))

    counter.change_progress(diverged)


def _deployed_ms(counter: CounterShards, checkpoints: Iterable[Checkpoint]) -> int:
    """The time at which a counter was first deployed, or 0 if nothing shows that it ever was."""
    saved = (shard.progress for checkpoint in checkpoints for shard in checkpoint.shards)
    times_ms = [counter.counter.deployed_ms, *(progress.deployed_ms for progress in (*counter.progress, *saved))]
    return min(filter(None, times_ms), default=0)


def _take_over_former_shard(counter: CounterShards, shard: int, generation: int) -> bool:
    former = former_shard(counter.counter.view, shard)
    if former:
        _fill(counter, shard, [former.rows], replace(former.progress, generation=generation))
    return former is not None


def _fill(counter: CounterShards, shard: int, parts: Iterable[StoredRows], progress: CounterProgress) -> None:
    """Replace a shard. It has no generation until it is whole, so nobody reads it or goes on from it before that."""
    unfinished = CounterProgress(swept_ms=unix_ms())
    counter.shards.write({shard: ShardWrite(unfinished, clears=True)})
    for part in parts:
        rows = {field: value for field, value in part if counter.is_wanted(decode_row(value))}
        counter.shards.write({shard: ShardWrite(unfinished, rows)})
    counter.shards.write({shard: ShardWrite(progress)})
