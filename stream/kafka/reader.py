"""The one reader of topics. It raises each error that waiting cannot mend, and logs the others."""

import logging
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Self

from rankstream.models.errors import Denied, Unavailable
from rankstream.stream.kafka.cluster import (
    OFFSET_END,
    TIMEOUT_S,
    Kafka,
    KafkaError,
    KafkaException,
    Message,
    TopicPartition,
)
from rankstream.stream.telemetry.logs import Throttle

log = logging.getLogger(__name__)

_LEADERLESS_S = 2.0
"""How long a partition may have no leader before it counts as unavailable. An election is quicker."""
_FAILED_LOGINS = 3
"""In a row. A broker that stops during a login makes one fail too."""
_BATCH_SIZE = 500
_DENIALS = (KafkaError.TOPIC_AUTHORIZATION_FAILED, KafkaError.CLUSTER_AUTHORIZATION_FAILED)


class PartitionId(NamedTuple):
    """One partition of one topic."""

    topic: str
    partition: int


class Reader:
    """A Kafka consumer, with a check on all that it reports.

    It is a member of `group` if one is given. `positions` holds the next offset of each assigned place, which
    passes transaction markers and compacted records only with `bounded`. `subject` names the topics in errors.
    """

    def __init__(
        self,
        kafka: Kafka,
        subject: str,
        *,
        group: str | None = None,
        bounded: bool = False,
        fetch_wait_ms: int | None = None,
        **properties: Any,
    ) -> None:
        self.positions: dict[PartitionId, int] = {}
        self._kafka, self._subject, self._group = kafka, subject, group
        self._failure: Exception | None = None
        self._failed_logins = 0
        self._warnings = Throttle(log)
        given = {"group.id": group, "enable.partition.eof": bounded, "fetch.wait.max.ms": fetch_wait_ms}
        properties |= {name: value for name, value in given.items() if value}
        self.consumer = kafka.consumer(error_cb=self._note, **properties)

    def span(self, place: PartitionId) -> range:
        """The offsets that the partition holds now. It waits for as long as a failed broker takes to be replaced."""
        started = time.monotonic()
        while True:
            try:
                return range(*self.consumer.get_watermark_offsets(TopicPartition(*place), _LEADERLESS_S))
            except (KafkaException, TypeError) as error:
                cause = error.args[0].str() if isinstance(error, KafkaException) else "no answer"
            refresh_leaders(self.consumer, place.topic)
            has_leader = place.partition in self._kafka.available_partitions(place.topic)
            if time.monotonic() - started > (3 * TIMEOUT_S if has_leader else _LEADERLESS_S):
                cause = cause if has_leader else f"no running broker has its partition {place.partition}"
                raise Unavailable(f"cannot read {place.topic}: {cause}")
            time.sleep(0.05)

    def spans(self, topics: Iterable[str]) -> dict[PartitionId, range]:
        """The offsets that each partition of these topics holds, asked for in the order of the topics."""
        places = [PartitionId(topic, number) for topic in topics for number in self._kafka.partitions(topic)]
        return {place: self.span(place) for place in places}

    def offsets(self, topic: str, partitions: Sequence[int], *, committed: bool = False) -> tuple[int, ...]:
        """The end of each partition, in one quick attempt; or else the offset that the reader's group has committed."""
        places = [TopicPartition(topic, partition, OFFSET_END) for partition in partitions]
        try:
            found = (self.consumer.committed if committed else self.consumer.offsets_for_times)(places, _LEADERLESS_S)
            error = next((entry.error for entry in found if entry.error), None)
        except KafkaException as raised:
            error = raised.args[0]
        if error:
            refresh_leaders(self.consumer, topic)
            raise Unavailable(f"cannot read the offsets of {topic}: {error.str()}")
        by_partition = {entry.partition: max(0, entry.offset) for entry in found}
        return tuple(map(by_partition.__getitem__, partitions))

    def assign(self, starts: Mapping[PartitionId, int]) -> None:
        """Read these places from these offsets on, and no others."""
        self.positions = dict(starts)
        self.consumer.assign([TopicPartition(*place, offset) for place, offset in starts.items()])

    def take(self, timeout_s: float, count: int = _BATCH_SIZE) -> list[Message]:
        """The records that are waiting. Only the first is waited for, where `consume` would wait for all."""
        first = self.consumer.poll(timeout_s)
        records = []
        for message in [] if first is None else [first, *self.consumer.consume(count - 1, 0)]:
            if self._is_record(message):
                self.positions[PartitionId(message.topic(), message.partition())] = message.offset() + 1
                records.append(message)
        self._check()
        return records

    def read(self, spans: Mapping[PartitionId, range], silence_s: float = 6 * TIMEOUT_S) -> Iterator[Message]:
        """The records at these offsets. The reader must be `bounded`."""
        unread = {place: span for place, span in spans.items() if span}
        self.assign({place: span.start for place, span in unread.items()})
        heard = time.monotonic()
        while unread:
            for message in self.take(0.05):
                if message.offset() in unread.get(PartitionId(message.topic(), message.partition()), ()):
                    yield message
                    heard = time.monotonic()
            for place in [place for place, span in unread.items() if self.positions[place] >= span.stop]:
                del unread[place]
                self.consumer.incremental_unassign([TopicPartition(*place)])
            if unread and time.monotonic() - heard > silence_s:
                raise Unavailable(f"cannot read {next(iter(unread)).topic} to its end")

    def _is_record(self, message: Message) -> bool:
        """Whether the message is no error. librdkafka reports refused access in this way, and only once."""
        if (error := message.error()) is None:
            self._failed_logins = 0
        elif error.code() == KafkaError._PARTITION_EOF:
            self.positions[PartitionId(message.topic(), message.partition())] = message.offset()
        elif not self._note(error, message.topic()):
            self._warnings.warning("read_failed", f"{message.topic() or self._subject}: {error.str()}")
        return error is None

    def _check(self) -> None:
        """Raises what the consumer has reported, if it cannot go on."""
        if self._failure:
            raise self._failure

    def _note(self, error: Any, topic: str | None = None) -> bool:
        """Keeps an error for `_check`, and says whether it is dealt with."""
        code, subject = error.code(), topic or self._subject
        if code != KafkaError._ALL_BROKERS_DOWN:
            self._failed_logins = self._failed_logins + 1 if code == KafkaError._AUTHENTICATION else 0
        if code == KafkaError.GROUP_AUTHORIZATION_FAILED:
            # librdkafka looks for the group of a reader that never joins one, too.
            if self._group:
                self._failure = Denied(f"cannot read {subject} in the group {self._group}: {error.str()}")
        elif code in _DENIALS or self._failed_logins >= _FAILED_LOGINS:
            self._failure = self._failure or Denied(f"cannot read {subject}: {error.str()}")
        elif error.fatal() or code == KafkaError._FATAL:
            self._failure = Unavailable(f"the consumer of {subject} has failed: {error.str()}")
        else:
            return False
        return True

    def close(self) -> None:
        """Close the consumer, which leaves its group."""
        self.consumer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def refresh_leaders(consumer: Any, topic: str) -> None:
    """Make a consumer look for a topic's leaders again. Otherwise it goes on asking one that has failed."""
    with suppress(KafkaException):
        consumer.list_topics(topic, _LEADERLESS_S)


def check_readable(kafka: Kafka, topic: str) -> None:
    """Raise `Denied` unless we may read the topic. Only a fetch can tell."""
    with Reader(kafka, topic, bounded=True, fetch_wait_ms=5) as reader:
        reader.assign({PartitionId(topic, number): OFFSET_END for number in kafka.available_partitions(topic)})
        deadline = time.monotonic() + TIMEOUT_S
        while set(reader.positions.values()) == {OFFSET_END} and time.monotonic() < deadline:
            reader.take(0.05, 1)
