"""The check that a view is current, whose result reaches the readers as the view's watermark."""

import math
import time
from collections import deque
from collections.abc import Mapping
from typing import Any

from rankstream.stream.live.topic_ends import Sample
from rankstream.stream.live.views import Confirmation, Shards, View, Watermark, covers, furthest

_MOST_SAMPLES = 600


class Freshness:
    """What one worker knows of one view. One thread calls `observe` and `publish_watermark`, and others read."""

    def __init__(self, view: View, max_staleness_s: float) -> None:
        self.view, self.max_staleness_s = view, max_staleness_s
        self.shards: Shards[Any] | None = None
        self.watermark: Watermark | None = None
        self.watermark_age_s = math.inf
        self.published_backfills: Mapping[str, int] = {}
        self.lag = 0
        self.confirmed: Sample | None = None
        """The latest sample whose records every shard has been seen to have."""
        self.furthest_offsets: dict[str, tuple[int, ...]] = {}
        """How far any shard has been seen to come, by the topic's id. Bad records before that have been reported."""
        self._generation = self._forgotten = 0
        self._unconfirmed: deque[Sample] = deque(maxlen=_MOST_SAMPLES)
        self._started_s = time.time()
        self._readable_until_s = 0.0

    def observe(self, shards: Shards[Any], sample: Sample, confirmation: Confirmation | None) -> None:
        """Compare the shards with a sample that was taken after they were read, and with the watermark in Redis."""
        self.shards = shards
        if shards.generation != self._generation:
            self._generation, self._forgotten, self.confirmed = shards.generation, 0, None
        is_same_topic = all(shard.topic_id == sample.topic_id for shard in shards.progress if shard.generation)
        offsets = shards.offsets if is_same_topic else ()
        is_same_topic |= not sample.topic_id  # A server with no Kafka has no topic to be behind.
        self.lag = sample.upstream_lag + sum(furthest(sample.ends, offsets)) - sum(offsets)
        if is_same_topic:
            known = self.furthest_offsets.get(sample.topic_id, ())
            self.furthest_offsets = {sample.topic_id: furthest(known, *(shard.offsets for shard in shards.progress))}
        self._unconfirmed.append(sample)
        is_whole = all(shard.generation == self._generation != 0 for shard in shards.progress)
        if is_whole and is_same_topic and covers(sample.ends, offsets):
            self._confirm(offsets, sample.topic_id)
        self._note(confirmation)

    def publish_watermark(self, backfills: Mapping[str, int], is_loaded: bool) -> None:
        """Publish the confirmed sample, once every shard has these backfills. Only the view's writer does so."""
        shards, confirmed = self.shards, self.confirmed
        if not (shards and confirmed and shards.generation == self._generation):
            return
        if not all(shard.has_backfills(backfills) for shard in shards.progress):
            return
        self._forgotten = max(self._forgotten, min(shard.forgotten for shard in shards.progress))
        watermark = Watermark(
            generation=self._generation,
            offsets=confirmed.ends,
            forgotten=self._forgotten,
            backfills=dict(backfills),
            gaps=tuple(dict.fromkeys(gap for shard in shards.progress for gap in shard.gaps)),
            max_staleness_s=self.max_staleness_s,
            is_loaded=is_loaded,
        )
        current_for_s = self.max_staleness_s - self.staleness_s
        self.view.publish_watermark(watermark, current_for_s)
        self.published_backfills = watermark.backfills
        self._note(Confirmation(watermark, current_for_s))

    @property
    def staleness_s(self) -> float:
        """The age of the confirmed sample, or of this object while there is none."""
        return time.time() - (self.confirmed.time_s if self.confirmed else self._started_s)

    @property
    def is_current(self) -> bool:
        """Whether readers take the view as current, and it has all that this worker has seen in the topic lately."""
        is_confirmed = self.confirmed is not None and self.staleness_s < self.max_staleness_s
        return is_confirmed and time.time() < self._readable_until_s

    def _confirm(self, offsets: tuple[int, ...], topic_id: str) -> None:
        """A sample that is not covered may be from before the topic lost records, so it holds no later one back."""
        covered = [
            sample for sample in self._unconfirmed if sample.topic_id == topic_id and covers(offsets, sample.ends)
        ]
        if covered and covered[-1].time_s:
            self.confirmed = covered[-1]
            while self._unconfirmed.popleft() is not self.confirmed:
                pass

    def _note(self, confirmation: Confirmation | None) -> None:
        assert self.shards
        self.watermark = confirmation.watermark if confirmation else None
        self.watermark_age_s = (
            confirmation.watermark.max_staleness_s - confirmation.current_for_s if confirmation else math.inf
        )
        if confirmation and all(shard.reaches(confirmation.watermark) for shard in self.shards.progress):
            self._readable_until_s = time.time() + confirmation.current_for_s
        else:
            self._readable_until_s = 0.0
