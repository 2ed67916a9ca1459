"""The record of forgotten users: a hash and a time for each, on a topic, or in Redis where there is no Kafka."""

import time
from collections.abc import Iterable
from contextlib import closing, suppress

import msgspec

from rankstream.features.errors import Unavailable
from rankstream.ranking.clock import unix_ms
from rankstream.ranking.counters.rows import Forgotten
from rankstream.stream.kafka.cluster import TIMEOUT_S, Kafka
from rankstream.stream.kafka.producers import ConfirmedProducer, OutgoingRecord
from rankstream.stream.kafka.reader import PartitionId, Reader
from rankstream.stream.settings import FORGOTTEN
from rankstream.stream.stores.package_store import read_notes
from rankstream.stream.stores.redis import RedisStore

_NOTES = "forgotten"


def publish_forgotten(kafka: Kafka, users: Iterable[str]) -> None:
    """Record on the topic that the users with these hashes are forgotten from now."""
    topic, now = kafka.settings.topic(FORGOTTEN), str(unix_ms()).encode()
    kafka.ensure_topics([topic])
    ConfirmedProducer(kafka).send(topic, [OutgoingRecord(user.encode(), now, partition=0) for user in users])


def note_forgotten(store: RedisStore, users: Iterable[str]) -> None:
    """Record the same in Redis."""
    for user in users:
        store.write_note(_NOTES, user, msgspec.msgpack.encode((user, unix_ms())))


def noted_forgotten(store: RedisStore) -> Forgotten:
    """The users that Redis has as forgotten."""
    return Forgotten(read_notes(store.notes(_NOTES), tuple[str, int]))


class ForgottenReader:
    """A reader of the topic, which keeps `forgotten` current. It connects when it is used, also after `close`."""

    def __init__(self, kafka: Kafka, forgotten: Forgotten) -> None:
        self._kafka, self._forgotten = kafka, forgotten
        self._place = PartitionId(kafka.settings.topic(FORGOTTEN), 0)
        self._reader: Reader | None = None

    def catch_up(self, idle_reader: Reader | None = None) -> int:
        """Read to the topic's end, and return that.

        A broker answers a connection in order, so an `idle_reader` learns the end without waiting behind a fetch.
        """
        if self._reader is None:
            self._reader = Reader(self._kafka, self._place.topic, bounded=True, fetch_wait_ms=100)
            self._reader.assign({self._place: 0})
        (end,) = (idle_reader or self._reader).ends(self._place.topic, [0])
        deadline = time.monotonic() + TIMEOUT_S
        while self._reader.positions[self._place] < end:
            if time.monotonic() > deadline:
                raise Unavailable(f"cannot read {self._place.topic} to its end")
            for message in self._reader.take(0.1):
                with suppress(ValueError):
                    self._forgotten[(message.key() or b"").decode()] = int(message.value() or b"")
        return end

    def close(self) -> None:
        """Close its connection."""
        if self._reader:
            self._reader.close()
        self._reader = None


def read_forgotten(kafka: Kafka) -> Forgotten:
    """The users that the topic has as forgotten."""
    forgotten = Forgotten()
    if kafka.partitions(kafka.settings.topic(FORGOTTEN)):
        with closing(ForgottenReader(kafka, forgotten)) as reader:
            reader.catch_up()
    return forgotten
