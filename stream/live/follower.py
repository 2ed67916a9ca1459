"""The thread that follows one topic: it checks how current the topic's views are, and writes those that it leases.

After any failure it starts again from what Redis holds, with new Kafka clients. So nothing that goes wrong needs a
repair of its own, and a client that is stuck is replaced.
"""

import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from typing import Any, Protocol

from rankstream.features.errors import Denied, RankstreamError, Unavailable
from rankstream.stream.live.freshness import Freshness
from rankstream.stream.live.topic_ends import Ends, Sample
from rankstream.stream.live.views import LEASE_S, Conflict, Progress, Shards, View, covers
from rankstream.stream.telemetry.logs import Throttle

log = logging.getLogger(__name__)

_CHECK_S, _HURRIED_CHECK_S, _RETRY_S = 1.0, 0.1, 0.5
_SHORTER_FOR_S = 1.0
"""How long a topic must end before what was read of it. A partition's new leader may say so for a moment."""


class Restart(Exception):
    """A writer has changed its views in such a way that it must start again from them."""


class Writer(Protocol):
    """The writer of some views, from one start until it is closed."""

    is_caught_up: bool
    """Whether it could start to write another view with no long wait."""

    def work(self, timeout_s: float) -> None:
        """Apply the records that are waiting, or that come within this time."""

    def settle(self, sample: Sample) -> None:
        """Bring each shard up to what has been read, and publish the watermarks."""

    def close(self, is_orderly: bool) -> None:
        """Close its connections. An orderly stop may first save its work."""


NewWriter = Callable[[Mapping[Freshness, Shards[Any]], Sample], Writer]
"""A function that makes a writer of the views that this worker leases, which may be none."""


class Follower:
    """The loop of one topic's views in one worker."""

    def __init__(
        self,
        name: str,
        views: Sequence[View],
        progress_type: type[Progress],
        max_staleness_s: float,
        new_ends: Callable[[], Ends],
        new_writer: NewWriter,
    ) -> None:
        self.freshness = [Freshness(view, max_staleness_s) for view in views]
        self.last_error: str | None = None
        """The latest failure, until the views are confirmed again."""
        self._name, self._progress_type = name, progress_type
        self._new_ends, self._new_writer = new_ends, new_writer
        self._check_s = min(_CHECK_S, max_staleness_s / 8)
        self._writer: Writer | None = None
        self._leased: dict[Freshness, Shards[Any]] = {}
        self._topic: tuple[str, int] | None = None
        self._failed_s = self._checked_s = 0.0
        self._shorter_since_s: float | None = None
        self._stopping, self._warnings = threading.Event(), Throttle(log)

    def run(self) -> None:
        """Follow the topic until `stop` is called."""
        threading.Thread(target=self._renew_leases, name="rankstream-leases", daemon=True).start()
        while not self._stopping.is_set():
            try:
                with closing(self._new_ends()) as ends:
                    self._follow(ends)
            except Denied:
                raise
            except (RankstreamError, OSError) as error:
                self.last_error, self._failed_s, self._leased = str(error), time.time(), {}
                self.hurry()
                self._warnings.warning("live_data", f"{error}; trying again")
                self._stopping.wait(_RETRY_S)
        with suppress(Unavailable):
            for freshness in self._leased:
                freshness.view.release(self._name)

    def stop(self) -> None:
        """Make `run` return."""
        self._stopping.set()

    @property
    def is_stopping(self) -> bool:
        """Whether `stop` has been called."""
        return self._stopping.is_set()

    def hurry(self) -> None:
        """Make the next check due at once."""
        self._checked_s = 0.0

    def _follow(self, ends: Ends) -> None:
        try:
            while not self._stopping.is_set():
                self._step(ends)
            self._close_writer(is_orderly=True)
        finally:
            self._close_writer()

    def _step(self, ends: Ends) -> None:
        is_current = all(freshness.is_current for freshness in self.freshness)
        interval_s = self._check_s if is_current else _HURRIED_CHECK_S
        try:
            if time.monotonic() - self._checked_s >= interval_s:
                self._check(ends)
                self._checked_s = time.monotonic()
            if self._writer:
                self._writer.work(_HURRIED_CHECK_S / 2)
            else:
                self._stopping.wait(_HURRIED_CHECK_S / 2)
        except (Restart, Conflict):
            self._close_writer()
            self.hurry()

    def _check(self, ends: Ends) -> None:
        stored = {freshness: Shards(freshness.view, self._progress_type) for freshness in self.freshness}
        sample = ends.sample()
        for freshness, shards in stored.items():
            freshness.observe(shards, sample, freshness.view.confirmation())
        if all(freshness.confirmed and freshness.confirmed.time_s > self._failed_s for freshness in stored):
            self.last_error = None
        # A worker that cannot reach Kafka does not come this far, so it leaves the lease to one that can.
        leased = {freshness: shards for freshness, shards in stored.items() if self._claims(freshness)}
        if not self._can_go_on(leased, sample):
            self._close_writer()
        if self._may_be_shorter_for_a_moment(leased, sample):
            return
        if self._writer is None:
            self._leased, self._topic = leased, (sample.topic_id, len(sample.ends))
            self._writer = self._new_writer(leased, sample)
        self._writer.settle(sample)

    def _claims(self, freshness: Freshness) -> bool:
        """Take or keep a view's lease. A worker that has just started lets the others try first."""
        is_able = freshness in self._leased or (self._writer and self._writer.is_caught_up)
        return bool(is_able or freshness.watermark_age_s > 2 * LEASE_S) and freshness.view.claim(self._name)

    def _renew_leases(self) -> None:
        """Keep the leases while the writer is busy for long, as with a large checkpoint."""
        while not self._stopping.wait(LEASE_S / 3):
            if time.monotonic() - self._checked_s > LEASE_S / 2:
                with suppress(Unavailable):
                    for freshness in self._leased:
                        freshness.view.claim(self._name)

    def _can_go_on(self, leased: Mapping[Freshness, Shards[Any]], sample: Sample) -> bool:
        """Whether the leases, the topic and Redis are as the writer knows them."""
        if leased.keys() != self._leased.keys() or (sample.topic_id, len(sample.ends)) != self._topic:
            return False
        for freshness, shards in leased.items():
            pairs = zip(shards.progress, self._leased[freshness].progress, strict=True)
            are_unchanged = all(
                stored.is_at(known) or stored.generation == known.generation == 0 for stored, known in pairs
            )
            if self._writer and not are_unchanged:
                self._warnings.warning("rebuilding", f"{freshness.view} is not as it was left; reading its topic again")
                return False
        return not any(is_shorter(sample, shards) for shards in leased.values())

    def _may_be_shorter_for_a_moment(self, leased: Mapping[Freshness, Shards[Any]], sample: Sample) -> bool:
        if not any(is_shorter(sample, shards) for shards in leased.values()):
            self._shorter_since_s = None
            return False
        self._shorter_since_s = self._shorter_since_s or time.monotonic()
        return time.monotonic() - self._shorter_since_s < _SHORTER_FOR_S

    def _close_writer(self, is_orderly: bool = False) -> None:
        writer, self._writer = self._writer, None
        if writer:
            writer.close(is_orderly)


def is_shorter(sample: Sample, shards: Shards[Any]) -> bool:
    """Whether a topic ends before what some shard has read of it."""
    read = (shard.offsets for shard in shards.progress if shard.topic_id == sample.topic_id)
    return not all(covers(sample.ends, offsets) for offsets in read)


class IdleWriter(Writer):
    """The `Writer` of a worker that has nothing to write."""

    is_caught_up = True

    def work(self, timeout_s: float) -> None:
        time.sleep(timeout_s)

    def settle(self, sample: Sample) -> None:
        pass

    def close(self, is_orderly: bool) -> None:
        pass
