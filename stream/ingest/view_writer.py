"""The thread that applies a topic's records to views in Redis.

Each write names the offset at which it expects the shard, so a record takes effect once, however many workers write it.
The workers share the partitions only to save work, and agree on that through Redis.
"""

import logging
import threading
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from rankstream.models.clock import unix_ms
from rankstream.models.errors import Denied, Unavailable
from rankstream.models.stores.views import SHARDS, Progress, View, shard_of
from rankstream.stream.ingest.topic_ends import Sample, TopicEnds
from rankstream.stream.kafka.cluster import Kafka, Message
from rankstream.stream.kafka.reader import PartitionId, Reader
from rankstream.stream.telemetry.logs import Throttle

log = logging.getLogger(__name__)

_BATCH_SIZE, _MOST_CHANGES = 2_000, 4_000
_GAP_S = 0.02
"""The least time between two small batches, since a write costs as much as dozens of records."""
_CHECK_S, _MEMBER_MS, _TOUCH_MS = 0.5, 3_000, 3_600_000

_JOIN = """
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now - ARGV[2])  -- First, so that a full Redis lets the rest pass.
redis.call('ZADD', KEYS[1], now, ARGV[1])
redis.call('PEXPIRE', KEYS[1], ARGV[2])
return redis.call('ZRANGE', KEYS[1], 0, -1)
"""

Changes = Callable[[Message, bool], Iterable[tuple[int, Any]]]
"""A function that is given one partition's records in order, each with whether no shard has had it yet.

It gives each change after the number of its view. A change starts with its row's field.
"""


class _Partition(NamedTuple):
    changes_of: Changes
    known: list[list[int]]
    """The offset of each shard of each view."""
    first_new: int


class ViewWriter:
    """The writer of some views of one topic. It starts `lookback` records before the first that a shard lacks."""

    def __init__(
        self,
        kafka: Kafka,
        ends: TopicEnds,
        views: Sequence[View],
        new_reader: Callable[[], Changes],
        name: str,
        lookback: int = 0,
    ) -> None:
        self.trouble: str | None = None
        """The reason that the last attempt to use Redis failed."""
        self._kafka, self._ends, self._views, self._new_reader = kafka, ends, views, new_reader
        self._name, self._lookback, self._store = name, lookback, views[0].store
        self._group = zlib.crc32(" ".join(sorted(view.id for view in views)).encode())
        self._members = self._store.key("writers", f"{self._group:08x}")
        self._origin, self._partitions = "", dict[int, _Partition]()
        self._applied: dict[tuple[str, int], int] = {}
        """The furthest that this writer has come, by the topic's id and the partition."""
        self._stopping = threading.Event()
        self._warnings = Throttle(log)

    def run(self) -> None:
        """Apply records until `stop` is called."""
        with Reader(self._kafka, self._ends.topic, bounded=True) as self._reader:
            checked = written = 0.0
            while not self._stopping.is_set():
                if time.monotonic() - checked > _CHECK_S and (sample := self._ends.latest):
                    self._retrying(self._check, sample)
                    checked = time.monotonic()
                if batch := self._reader.take(0.1, _BATCH_SIZE):
                    if len(batch) < _BATCH_SIZE and (wait_s := written + _GAP_S - time.monotonic()) > 0:
                        time.sleep(wait_s)
                        batch += self._reader.take(0, _BATCH_SIZE)
                    written = time.monotonic()
                    self._retrying(self._fetch_schemas, batch)
                    if not self._stopping.is_set():
                        self._apply(batch)
        with suppress(Unavailable):
            self._store.run([("ZREM", self._members, self._name)])

    def stop(self) -> None:
        """Make `run` return."""
        self._stopping.set()

    def _retrying(self, work: Callable[..., None], *arguments: Any) -> None:
        while not self._stopping.is_set():
            try:
                work(*arguments)
                self.trouble = None
                return
            except Denied:
                raise
            except Unavailable as error:
                self.trouble = str(error)
                self._warnings.warning(
                    "ingest_failed", f"{error}; retrying, while {self._ends.topic} keeps the records"
                )
                self._stopping.wait(_CHECK_S)

    def _fetch_schemas(self, batch: Sequence[Message]) -> None:
        if self._views[0].declaration.kind == "table":
            self._kafka.schemas.fetch_for(part for message in batch for part in (message.key(), message.value()))

    def _check(self, sample: Sample) -> None:
        """Take this worker's share of the partitions, go back where Redis has, and move up the unchanged shards."""
        owned, progress = self._share(sample), [view.progress() for view in self._views]
        kept = self._partitions if sample.origin == self._origin else {}
        self._origin, self._partitions, starts = sample.origin, {}, {}
        for number in owned:
            stored = [[shard.offset(sample.origin, number) for shard in shards] for shards in progress]
            place, state = PartitionId(self._ends.topic, number), kept.get(number)
            pairs = zip(stored, state.known, strict=True) if state else ()
            if state and all(now >= before for of_view in pairs for now, before in zip(*of_view, strict=True)):
                self._partitions[number], starts[place] = state._replace(known=stored), self._reader.positions[place]
            else:
                if min(map(min, stored)) < (applied := self._applied.get((sample.origin, number), 0)):
                    self._warnings.warning("rebuilding", f"{self._store} lost data; reading {self._ends.topic} again")
                self._partitions[number] = _Partition(self._new_reader(), stored, max(applied, *map(max, stored)))
                starts[place] = max(0, min(map(min, stored)) - self._lookback)
        if starts != self._reader.positions:
            self._reader.assign(starts)
        for place, position in starts.items():
            for view, shards in enumerate(progress):
                touched = [at for at, shard in enumerate(shards) if self._needs_touch(shard, sample)]
                self._write(place.partition, view, position, dict.fromkeys(range(SHARDS), ()), touched)

    def _needs_touch(self, shard: Progress, sample: Sample) -> bool:
        """A write with no change clears what is of another topic, and shows that a shard is not neglected."""
        is_idle = 0 < shard.updated < unix_ms() - _TOUCH_MS and shard.has_read(sample.origin, sample.offsets)
        return shard.origin not in ("", self._origin) or is_idle

    def _share(self, sample: Sample) -> list[int]:
        if time.time() - self._ends.sampled_s > 3 * _MEMBER_MS / 1000:  # Another worker may be able to reach Kafka.
            return list(self._partitions)
        (found,) = self._store.run([("EVAL", _JOIN, 1, self._members, self._name, _MEMBER_MS)])
        members = sorted(found)
        ours = members.index(self._name.encode())
        return [number for number in range(len(sample.offsets)) if (number + self._group) % len(members) == ours]

    def _apply(self, batch: Sequence[Message]) -> None:
        by_partition = defaultdict[int, list[Message]](list)
        for message in batch:
            by_partition[message.partition()].append(message)
        for number, messages in by_partition.items():
            changes, count = [defaultdict[int, list[Any]](list) for _ in self._views], 0
            if (state := self._partitions.get(number)) is None:
                continue
            for message in messages:
                for view, change in state.changes_of(message, (offset := message.offset()) >= state.first_new):
                    if offset >= state.known[view][shard := shard_of(change[0])]:
                        changes[view][shard].append((offset, change))
                        count += 1
                if count >= _MOST_CHANGES or message is messages[-1]:
                    for view, of_view in enumerate(changes):
                        self._retrying(self._write, number, view, offset + 1, of_view, ())
                        of_view.clear()
                    count = 0
            self._applied[self._origin, number] = max(offset + 1, self._applied.get((self._origin, number), 0))

    def _write(self, number: int, view: int, end: int, changes: Any, touched: Sequence[int]) -> None:
        """Bring the shards that `changes` names up to `end`. If Redis has lost any, the partition starts over."""
        while state := self._partitions.get(number):
            known = state.known[view]
            spans = {at: range(known[at], max(known[at], end)) for at in changes if known[at] < end or at in touched}
            if not spans:
                return
            unwritten = {at: [change for offset, change in changes[at] if offset >= known[at]] for at in spans}
            elsewhere, touched = self._views[view].write(self._origin, number, spans, unwritten), ()
            for at, span in spans.items():
                known[at] = elsewhere.get(at, span.stop)
                if known[at] < span.start:
                    self._partitions.pop(number, None)
