"""The events that wait to be written to one counter, with what became of each."""

import collections
from collections.abc import Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from rankstream.features.counting import MissingKey, Occurrence, Tally, keys_of
from rankstream.features.graph.counters import IMPRESSION, RESPONSE
from rankstream.ranking.counters.rows import Rows, rows_of, stored_field
from rankstream.ranking.messages.feedback import Windows
from rankstream.stream.live.counter_view import CounterProgress, CounterShards, memory_ms, with_gap
from rankstream.stream.live.views import Gap, GapCause, furthest, shard_of
from rankstream.stream.telemetry.live import COUNTED, FOUND_LATER

_MOST_KEYS, _MOST_INCREMENTS = 60_000, 600_000
"""A larger batch makes fewer writes of a popular key. These limits bound its memory, and each pause of Redis."""


class CounterBatch:
    """One counter's share of some records of a topic with so many partitions."""

    def __init__(
        self, counter: CounterShards, windows: Windows, partitions: int, lost_until_ms: Mapping[int, int]
    ) -> None:
        self._lost_until_ms = lost_until_ms
        self._counter, self._table, self._windows = counter, counter.table, windows
        self._tally = Tally(counter.table)
        self._places: list[tuple[int, int, int, int]] = []
        """The partition, the offset, the arrival and the origin of each occurrence in the tally."""
        self._offsets = [furthest(progress.offsets, [0] * partitions) for progress in counter.progress]
        self._least_offsets = [min(of_partition) for of_partition in zip(*self._offsets, strict=True)]
        self._first = counter.progress[0]
        self._outcomes = collections.Counter[str]()
        self._uncounted = self._uncounted_ms = 0
        self._gaps: list[Gap] = []

    @property
    def is_full(self) -> bool:
        """Whether it should be written before it grows."""
        return self._tally.key_count > _MOST_KEYS or self._tally.size > _MOST_INCREMENTS

    @property
    def has_facts(self) -> bool:
        """Whether it changes the facts, which the first shard holds."""
        return bool(self._outcomes or self._gaps)

    def add(self, occurrence: Occurrence, partition: int, offset: int) -> None:
        """Add what one record gave. It is passed over in each shard that has had that record."""
        if offset < self._least_offsets[partition] or not self._tally.counts(occurrence.event):
            return
        if partition in self._lost_until_ms and self._may_follow_lost_record(occurrence, partition, offset):
            self._gaps = _widened(self._gaps, "expired", occurrence.arrival_ms)
        keys = keys_of(self._table, occurrence)
        if not isinstance(keys, MissingKey):
            self._tally.add(occurrence, keys)
            self._places.append((partition, offset, occurrence.arrival_ms, occurrence.origin_ms))
        is_counted_response = occurrence.event == RESPONSE and not isinstance(keys, MissingKey)
        if not is_counted_response and self._is_new_to_facts(partition, offset, occurrence.arrival_ms):
            self._note_outcome(occurrence, keys if isinstance(keys, MissingKey) else None)

    def add_gap(self, gap: Gap, partition: int, offset: int) -> None:
        """Add a gap that a record tells of."""
        if self._is_new_to_facts(partition, offset, gap.end_ms):
            self._gaps.append(gap)

    def rows(self) -> Rows:
        """The rows to add."""
        if not self._tally.size:
            return ()
        increments = self._tally.increments()
        partitions, offsets, arrivals_ms, origins_ms = self._tally.spread(self._places).T
        backfilled_until_ms = np.array([progress.backfilled_until_ms for progress in self._counter.progress])
        shard_offsets = np.array(self._offsets)
        is_new_to_all = (offsets >= shard_offsets.max(axis=0)[partitions]) & (arrivals_ms > backfilled_until_ms.max())
        if not is_new_to_all.all():
            shard_of_code = np.array([0, *(shard_of(stored_field(self._table, key)) for key in increments.keys[1:])])
            shards = shard_of_code[increments.codes]
            is_new = (offsets >= shard_offsets[shards, partitions]) & (arrivals_ms > backfilled_until_ms[shards])
            increments, origins_ms = increments.where(is_new), origins_ms[is_new]
        return rows_of(self._table, increments, origins_ms, self._counter.forgotten)

    def with_facts(self, progress: CounterProgress) -> CounterProgress:
        """The first shard's progress, with what became of these events."""
        outcomes = {name: progress.outcomes.get(name, 0) + count for name, count in self._outcomes.items()}
        is_same_spell = progress.uncounted_ms > self._uncounted_ms - memory_ms(self._table)
        progress = replace(
            progress,
            outcomes=progress.outcomes | outcomes,
            uncounted=max(0, self._uncounted + (progress.uncounted if is_same_spell else 0)),
            uncounted_ms=max(progress.uncounted_ms, self._uncounted_ms),
        )
        for gap in self._gaps:
            progress = with_gap(progress, gap)
        return progress

    def _is_new_to_facts(self, partition: int, offset: int, arrival_ms: int) -> bool:
        return offset >= self._offsets[0][partition] and arrival_ms > self._first.backfilled_until_ms

    def _may_follow_lost_record(self, occurrence: Occurrence, partition: int, offset: int) -> bool:
        """Whether the join may have lacked an event's response, or the record that it repeats."""
        lost_until_ms, arrival_ms = self._lost_until_ms[partition], occurrence.arrival_ms
        if arrival_ms < self._first.deployed_ms or not self._is_new_to_facts(partition, offset, arrival_ms):
            return False
        if occurrence.event == RESPONSE:
            return occurrence.time_ms < lost_until_ms < arrival_ms
        return not occurrence.request_ms and arrival_ms <= lost_until_ms + self._windows.of(occurrence.event)

    def _note_outcome(self, occurrence: Occurrence, missing: MissingKey | None) -> None:
        if missing is MissingKey.NOT_CONCERNED:
            return
        if occurrence.is_completion:
            self._outcomes[FOUND_LATER] += 1
            self._uncounted -= 1
        if missing is None:
            self._outcomes[COUNTED] += 1
            if IMPRESSION in self._table.events:
                self._outcomes[IMPRESSION] += occurrence.event == IMPRESSION
            return
        is_of_other_algorithm = occurrence.algorithm and occurrence.algorithm not in self._counter.counter.algorithms
        if is_of_other_algorithm:
            return
        self._outcomes[missing.value] += len(occurrence.actions)
        self._uncounted += len(occurrence.actions)
        self._uncounted_ms = max(self._uncounted_ms, occurrence.arrival_ms)
        if self._is_in_log(occurrence, missing):
            self._gaps = _widened(self._gaps, "unrecorded", occurrence.arrival_ms)

    def _is_in_log(self, occurrence: Occurrence, missing: MissingKey) -> bool:
        """Whether training would count an event that cannot be counted here, since it computes its key."""
        if occurrence.arrival_ms < self._first.deployed_ms:
            return False
        if missing is MissingKey.UNKNOWN_REQUEST:
            return occurrence.arrival_ms <= self._first.unreported_ms + self._windows.of(occurrence.event)
        return missing is MissingKey.UNRECORDED and bool(occurrence.algorithm)


def _widened(gaps: Sequence[Gap], cause: GapCause, time_ms: int) -> list[Gap]:
    """Some gaps, with one of this cause that takes in this time."""
    times_ms = [time_ms, *(end for gap in gaps if gap.cause == cause for end in (gap.start_ms, gap.end_ms))]
    return [*(gap for gap in gaps if gap.cause != cause), Gap(cause, min(times_ms), max(times_ms))]
