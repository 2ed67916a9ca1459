"""A reader of a topic that notices if the topic is no longer the one that was read before.

A broker that loses its last records gives their offsets to others. So the cursor reads the last record that it knows
again, at its start and whenever it has lost a broker.
"""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from msgspec.structs import replace

from rankstream.stream.kafka.cluster import Kafka
from rankstream.stream.kafka.reader import PartitionId, Reader
from rankstream.stream.kafka.records import Message, arrival_ms
from rankstream.stream.live.views import LastRecord, Progress, furthest

P = TypeVar("P", bound=Progress)
BATCH_SIZE = 2_000


class Diverged(Exception):
    """The topic has lost records that were read, and may have others at their offsets."""


class Cursor:
    """A reader of each partition of a topic, from `offsets` on. `shards` tell what has been read of it before."""

    def __init__(self, kafka: Kafka, topic: str, offsets: Sequence[int], shards: Iterable[Progress]) -> None:
        self.offsets = list(offsets)
        """The offset of each partition before which all records have been given."""
        self.last_records: dict[int, LastRecord] = {}
        self.skipped: dict[int, range] = {}
        """The offsets that had no record, in each partition in which the last `take` passed over some."""
        self.stop_offsets: Sequence[int] | None = None
        """The offsets from which it gives no record."""
        self._topic, self._reader = topic, Reader(kafka, topic, bounded=True)
        self._places = [PartitionId(topic, partition) for partition in range(len(offsets))]
        self._expected: dict[int, dict[int, int]] = defaultdict(dict)
        """The checksums of the known records that it has yet to read, by partition and offset."""
        self._rewind([shard.last_records for shard in shards])

    @property
    def is_verified(self) -> bool:
        """Whether it has found the topic to be as it was."""
        return not any(self._expected.values())

    def take(self, timeout_s: float) -> list[Message]:
        """The next records. It raises `Diverged`."""
        messages = self._reader.take(timeout_s, BATCH_SIZE)
        self.skipped = {}
        if self._reader.disconnections > self._disconnections:
            self._rewind([self.last_records])
            return []
        new, last_messages = [], {}
        for message in messages:
            partition, offset = message.partition(), message.offset()
            if offset != self._next[partition] or self._expected[partition]:
                self._check(message)
            self._next[partition] = offset + 1
            if self.stop_offsets is None or offset < self.stop_offsets[partition]:
                last_messages[partition] = message
                if offset >= self.offsets[partition]:
                    new.append(message)
        for partition, message in last_messages.items():
            if message.offset() + 1 >= self.offsets[partition]:
                self.last_records[partition] = LastRecord(
                    message.offset(), _checksum(message), arrival_ms(message) or 0
                )
        for place in self._places:
            self._advance(place.partition, self._reader.positions[place])
        return new

    def go_on(self, stop_offsets: Sequence[int] | None) -> None:
        """Read on from where it has stopped, up to other offsets or without an end."""
        self.stop_offsets = stop_offsets
        self._rewind([])

    def advanced(self, progress: P) -> P:
        """A shard's progress once it has all that the cursor has given."""
        offsets = furthest(progress.offsets, self.offsets)
        reached = {at: record for at, record in self.last_records.items() if self.offsets[at] == offsets[at]}
        return replace(progress, offsets=offsets, last_records=progress.last_records | reached)

    def close(self) -> None:
        """Close its connection."""
        self._reader.close()

    def _rewind(self, known: Iterable[Mapping[int, LastRecord]]) -> None:
        for last_records in known:
            for partition, record in last_records.items():
                self._expected[partition][record.offset] = record.checksum
        self._next = [min([offset, *self._expected[partition]]) for partition, offset in enumerate(self.offsets)]
        self._disconnections = self._reader.disconnections
        self._reader.assign(dict(zip(self._places, self._next, strict=True)))

    def _check(self, message: Message) -> None:
        """Check a record that is known, or that does not follow the one before."""
        partition, offset = message.partition(), message.offset()
        if offset < self._next[partition]:
            raise Diverged
        self._note_skip(partition, offset)
        expected = self._expected[partition]
        if offset in expected and expected.pop(offset) != _checksum(message):
            raise Diverged
        missing = [known for known in expected if known < offset]
        if missing:
            (start,) = self._reader.starts(self._topic, [partition])
            if max(missing) >= start:  # Compaction may have taken it, but nothing shows that.
                raise Diverged
            self._drop_expected(partition, offset)

    def _advance(self, partition: int, position: int) -> None:
        """The reader's position also passes the offsets at a partition's end that have no record."""
        if position > self._next[partition]:
            self._note_skip(partition, position)
            self._drop_expected(partition, position)
            self._next[partition] = position
        if self.stop_offsets is not None:
            position = min(position, self.stop_offsets[partition])
        self.offsets[partition] = max(self.offsets[partition], position)

    def _note_skip(self, partition: int, end: int) -> None:
        start = max(self._next[partition], self.offsets[partition])
        if end > start:
            earlier = self.skipped.get(partition)
            self.skipped[partition] = range(earlier.start if earlier else start, end)

    def _drop_expected(self, partition: int, before: int) -> None:
        expected = self._expected[partition]
        self._expected[partition] = {offset: checksum for offset, checksum in expected.items() if offset >= before}


def _checksum(message: Message) -> int:
    start = zlib.crc32(message.key() or b"", message.timestamp()[1] % 2**32)
    return zlib.crc32(message.value() or b"", start)
