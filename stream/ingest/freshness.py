"""The check that a view is current, whose result reaches the readers as the view's floor."""

import time
from collections import deque
from collections.abc import Sequence

from rankstream.models.stores.views import Progress, View
from rankstream.stream.ingest.topic_ends import Sample
from rankstream.stream.telemetry.live import ViewStatus

_MOST_SAMPLES = 600


class Freshness:
    """What one worker knows of one view. One thread calls `check`, and others read."""

    def __init__(self, view: View, max_staleness_s: float) -> None:
        self.view, self._max_staleness_s = view, max_staleness_s
        self.confirmed: Sample | None = None
        """The latest sample whose records every shard has been seen to have."""
        self.floor: Progress | None = None
        self.wanted_backfill = 0
        self._truncated: str | None = None
        """The id of the topic, once that has been seen to end before what Redis has."""
        self._samples: deque[Sample] = deque(maxlen=_MOST_SAMPLES)
        self._started_s, self._lag, self._is_whole = time.time(), 0, False

    def check(self, shards: Sequence[Progress], sample: Sample) -> None:
        """Vouch for the view, if it is recent enough. `sample` must have been taken after `shards` were read."""
        self._samples.append(sample)
        ends = list(enumerate(sample.offsets))
        behind = [[end - shard.offset(sample.origin, number) for shard in shards] for number, end in ends]
        self._lag = sample.upstream_lag + sum(max(0, *of_partition) for of_partition in behind)
        self._truncated = sample.origin if sample.origin == self._truncated else None
        if any(min(of_partition) < 0 for of_partition in behind):
            self._truncated = sample.origin
            return
        while self._samples and self._is_settled(self._samples[0], shards, sample.origin):
            if (reached := self._samples.popleft()).origin == sample.origin and reached.time_s:
                self.confirmed = reached
        if (confirmed := self.confirmed) is None:
            return
        floor, backfilled = self.floor or Progress(), min(shard.backfilled for shard in shards)
        if self.floor is None and backfilled < self.wanted_backfill:
            return
        self.floor = floor = Progress(
            confirmed.origin,
            confirmed.offsets,
            confirmed.forgotten if min(shard.forgotten for shard in shards) >= confirmed.forgotten else floor.forgotten,
            self.wanted_backfill if backfilled >= self.wanted_backfill else floor.backfilled,
        )
        self._is_whole = all(shard.reaches(floor) for shard in shards)
        if (valid_s := self._max_staleness_s - self.staleness_s) > 0:
            self.view.vouch(floor, valid_s)

    def _is_settled(self, sample: Sample, shards: Sequence[Progress], origin: str) -> bool:
        return sample.origin != origin or all(shard.has_read(origin, sample.offsets) for shard in shards)

    @property
    def staleness_s(self) -> float:
        """The age of the confirmed sample, or of this object while there is none."""
        return time.time() - (self.confirmed.time_s if self.confirmed else self._started_s)

    @property
    def is_current(self) -> bool:
        """Whether readers accept the view."""
        return self._is_whole and self.staleness_s < self._max_staleness_s

    def status(self, trouble: str | None, events: dict[str, int]) -> ViewStatus:
        """The report, with any trouble of the other parts."""
        declared = self.view.declaration
        return ViewStatus(
            declared.name,
            declared.kind,
            self._lag,
            round(self.staleness_s, 2),
            self.is_current,
            trouble,
            events,
            self._truncated is not None,
        )
