"""A worker's own state of the join, which is a file that has no name, in the folder for temporary files.

It ends with the process, and is rebuilt from the events topic. Every worker keeps one, so that any can take over the
counters with no wait.
"""

import sqlite3
from collections.abc import Iterator, Mapping, Sequence

from rankstream.ranking.clock import unix_ms
from rankstream.ranking.counters.event_join import EventJoin
from rankstream.ranking.counters.rows import Forgotten
from rankstream.ranking.messages.feedback import Windows
from rankstream.stream.live.event_topic import EventTopic
from rankstream.stream.live.views import LastRecord, covers, earliest, furthest

_DISORDER_MS = 300_000
"""By how much a record's time may be before that of the one before it."""
_SPARE_MS = 1_200_000
"""How much longer than the join window a record is kept, so that a rebuild from a checkpoint finds what it needs."""
_CACHE_KB = 32_000


def temporary_database() -> sqlite3.Connection:
    """A database on disk that SQLite deletes however the process ends."""
    database = sqlite3.connect("", isolation_level=None, check_same_thread=False)
    database.executescript(f"PRAGMA journal_mode = OFF; PRAGMA cache_size = -{_CACHE_KB}; PRAGMA secure_delete = FAST")
    return database


class JoinStore:
    """The join of the events topic, with the part of the topic that it holds."""

    join: EventJoin

    def __init__(self, windows: Windows, forgotten: Forgotten) -> None:
        self.windows, self._forgotten = windows, forgotten
        self.lost_until_ms: dict[int, int] = {}
        """For each partition in which Kafka deleted records that the join needed, the time by which they had come."""
        self._database: sqlite3.Connection | None = None
        self._topic_id = ""
        self._first_offsets: tuple[int, ...] = ()
        self._next_offsets: tuple[int, ...] = ()
        self._expired_ms: dict[int, int] = {}
        self._scrubbed = Forgotten()

    def start_offsets(
        self, topic: EventTopic, needed: Sequence[int], last: Mapping[int, LastRecord]
    ) -> tuple[int, ...]:
        """Where to read from, so that the records from the `needed` offsets on find all that came before them."""
        times_ms = [unix_ms() if time_ms is None else time_ms for time_ms in topic.times_around(needed)]
        since_ms = [min(time_ms, unix_ms()) - self.windows.longest_ms - _DISORDER_MS for time_ms in times_ms]
        first_offsets = earliest(needed, topic.offsets_at(since_ms))
        has_start = covers(first_offsets, self._first_offsets) and covers(self._next_offsets, first_offsets)
        is_same_topic = topic.id == self._topic_id and covers(topic.ends, self._next_offsets)
        has_expired = is_same_topic and any(since_ms[at] < expired_ms for at, expired_ms in self._expired_ms.items())
        if not (self._database and is_same_topic and has_start) or has_expired:
            self._start_empty(topic.id, first_offsets)
            self.lost_until_ms = _lost_until_ms(topic, first_offsets, last)
        return earliest(needed, self._next_offsets)

    def advance(self, offsets: Sequence[int]) -> None:
        """Note that it has had every record before these offsets."""
        self._next_offsets = furthest(self._next_offsets, offsets)

    def expire(self, partition: int, time_ms: int) -> None:
        """Drop what no record of a partition can need, now that its records have come to this time."""
        before_ms = min(time_ms, unix_ms()) - self.windows.longest_ms - _SPARE_MS
        if before_ms > self._expired_ms.get(partition, 0):
            self.join.expire(partition, before_ms)
            self._expired_ms[partition] = before_ms

    def forget(self) -> Iterator[None]:
        """Remove the users who were forgotten since the last call, and yield after each short step."""
        if self._forgotten != self._scrubbed:
            forgotten = Forgotten(self._forgotten)
            yield from self.join.forget([user for user, _ in forgotten.items() - self._scrubbed.items()])
            self._scrubbed = forgotten

    def discard(self) -> None:
        """Delete it all."""
        if self._database:
            self._database.close()
        self._database = None

    def _start_empty(self, topic_id: str, offsets: tuple[int, ...]) -> None:
        self.discard()
        self._database = temporary_database()
        self.join = EventJoin(self._database, self.windows, self._forgotten)
        self._database.execute("BEGIN")  # Nothing has to outlast the process, and a commit costs more than a record.
        self._topic_id, self._first_offsets, self._next_offsets = topic_id, offsets, offsets
        self._expired_ms, self._scrubbed = {}, Forgotten(self._forgotten)


def _lost_until_ms(topic: EventTopic, first_offsets: Sequence[int], last: Mapping[int, LastRecord]) -> dict[int, int]:
    """The latest time that a deleted record can have, in each partition that is needed from its very start."""
    cut = [partition for partition, start in enumerate(topic.starts) if start and first_offsets[partition] <= start]
    first_times_ms = topic.times_around(topic.starts) if cut else []
    lost_until_ms = {}
    for partition in cut:
        record = last.get(partition)
        if record and record.time_ms and record.offset == topic.starts[partition] - 1:
            lost_until_ms[partition] = record.time_ms
        else:
            lost_until_ms[partition] = first_times_ms[partition] or unix_ms()
    return lost_until_ms
