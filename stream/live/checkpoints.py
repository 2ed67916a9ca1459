"""Checkpoints: saved copies of a counter's shards, on a compacted topic.

    first partition:   ID/SLOT               a `Checkpoint`, which says where its rows are
    last partition:    ID/SLOT/SHARD/PART    some of a shard's rows

A counter has two slots, and a new checkpoint takes the older one. So a save that fails harms neither the latest
checkpoint nor anything else, and compaction leaves two.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import count

import msgspec

from rankstream.features.errors import Denied, RankstreamError
from rankstream.stream.kafka.cluster import TIMEOUT_S, Kafka
from rankstream.stream.kafka.producers import ConfirmedProducer, OutgoingRecord
from rankstream.stream.kafka.reader import PartitionId, Reader
from rankstream.stream.live.counter_view import CounterProgress
from rankstream.stream.settings import CHECKPOINTS

_PART_BYTES = 256 * 2**10
StoredRows = list[tuple[bytes, bytes]]
"""Fields with their values, as Redis has them."""


class SavedShard(msgspec.Struct, frozen=True):
    """One shard of a checkpoint: its progress, and the offsets of its rows."""

    progress: CounterProgress
    parts: int
    start: int
    stop: int


class Checkpoint(msgspec.Struct, frozen=True):
    """A copy of a counter. Each shard is from a moment of its own."""

    counter: str
    slot: int
    saved_ms: int
    shards: Sequence[SavedShard] = ()


class _Part(msgspec.Struct, frozen=True, array_like=True):
    saved_ms: int
    rows: StoredRows


class Unreadable(Exception):
    """The topic no longer has all of a saved shard."""


class Checkpoints:
    """The checkpoints of a deployment's counters."""

    def __init__(self, kafka: Kafka) -> None:
        self._kafka, self._topic = kafka, kafka.settings.topic(CHECKPOINTS)

    def of(self, counter_id: str) -> list[Checkpoint] | None:
        """A counter's checkpoints, the latest first, or `None` if the topic is missing or may not be read."""
        by_slot = {}
        keys = {f"{counter_id}/{slot}".encode(): slot for slot in (0, 1)}
        try:
            if not self._kafka.partitions(self._topic):
                return None
            with self._reader() as reader:
                place = PartitionId(self._topic, 0)
                for message in reader.read({place: reader.span(place)}, TIMEOUT_S):
                    if message.key() in keys:
                        by_slot[message.key()] = message.value()
        except Denied:
            return None
        found = []
        for value in filter(None, by_slot.values()):
            with suppress(msgspec.DecodeError, UnicodeError):
                found.append(msgspec.msgpack.decode(value, type=Checkpoint))
        return sorted(found, key=lambda checkpoint: -checkpoint.saved_ms)

    def rows(self, checkpoint: Checkpoint, shard: int) -> Iterator[StoredRows]:
        """The rows of one shard, a part at a time. It raises `Unreadable`, at the latest after the last."""
        saved, prefix, parts = checkpoint.shards[shard], _key(checkpoint, shard, ""), 0
        if not saved.parts:
            return
        with self._reader() as reader:
            place = PartitionId(self._topic, self._kafka.require(self._topic)[-1])
            held = reader.span(place)
            if saved.start < held.start or saved.stop > held.stop:
                raise Unreadable
            for message in reader.read({place: range(saved.start, saved.stop)}, TIMEOUT_S):
                part = _read_part(message.value()) if (message.key() or b"").startswith(prefix) else None
                if part and part.saved_ms == checkpoint.saved_ms:
                    parts += 1
                    yield part.rows
        if parts != saved.parts:
            raise Unreadable

    def save_shard(
        self, checkpoint: Checkpoint, shard: int, progress: CounterProgress, rows: Iterable[tuple[bytes, bytes]]
    ) -> SavedShard:
        """Write one shard of a checkpoint that is being saved."""
        partition, numbers = self._kafka.require(self._topic)[-1], count()
        values = (msgspec.msgpack.encode(_Part(checkpoint.saved_ms, part)) for part in _in_parts(rows))
        records = (OutgoingRecord(_key(checkpoint, shard, next(numbers)), value, partition) for value in values)
        offsets = self._producer.send(self._topic, records)
        return SavedShard(progress, next(numbers), offsets.start, offsets.stop)

    def finish(self, checkpoint: Checkpoint, replaced: Checkpoint | None) -> None:
        """List a checkpoint whose shards are saved, and delete what is left of the one that had its slot."""
        listing = OutgoingRecord(_listing_key(checkpoint), msgspec.msgpack.encode(checkpoint), partition=0)
        self._producer.send(self._topic, [listing])
        if replaced:
            self._delete_parts(replaced, [saved.parts for saved in checkpoint.shards])

    def delete(self, counter_id: str) -> None:
        """Delete the checkpoints of a counter that is no longer used."""
        for checkpoint in self.of(counter_id) or ():
            self._producer.send(self._topic, [OutgoingRecord(_listing_key(checkpoint), None, partition=0)])
            self._delete_parts(checkpoint, [0] * len(checkpoint.shards))

    def _delete_parts(self, checkpoint: Checkpoint, first_parts: Sequence[int]) -> None:
        partition = self._kafka.require(self._topic)[-1]
        keys = (
            _key(checkpoint, shard, part)
            for shard, saved in enumerate(checkpoint.shards)
            for part in range(first_parts[shard], saved.parts)
        )
        self._producer.send(self._topic, (OutgoingRecord(key, None, partition) for key in keys))

    def create_topic(self) -> None:
        """Create the topic if that can be done. Otherwise saving fails, and says why."""
        with suppress(RankstreamError):
            self._kafka.ensure_topics([self._topic])

    def _reader(self) -> Reader:
        return Reader(self._kafka, self._topic, bounded=True, fetch_wait_ms=5)

    @cached_property
    def _producer(self) -> ConfirmedProducer:
        return ConfirmedProducer(self._kafka, {"compression.type": "lz4", "batch.size": _PART_BYTES})


def _listing_key(checkpoint: Checkpoint) -> bytes:
    return f"{checkpoint.counter}/{checkpoint.slot}".encode()


def _key(checkpoint: Checkpoint, shard: int, part: int | str) -> bytes:
    return f"{checkpoint.counter}/{checkpoint.slot}/{shard}/{part}".encode()


def _read_part(value: bytes | None) -> _Part | None:
    try:
        return msgspec.msgpack.decode(value or b"", type=_Part)
    except msgspec.DecodeError:
        return None


def _in_parts(rows: Iterable[tuple[bytes, bytes]]) -> Iterator[StoredRows]:
    part: StoredRows = []
    size = 0
    for field, value in rows:
        part.append((field, value))
        size += len(field) + len(value)
        if size >= _PART_BYTES:
            yield part
            part, size = [], 0
    if part:
        yield part
