"""The one reader of topics. It raises each error that waiting cannot mend, and logs the others."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Self

from rankstream.features.errors import Denied, Unavailable
from rankstream.stream.kafka.cluster import (
    OFFSET_BEGINNING,
    OFFSET_END,
    TIMEOUT_S,
    Kafka,
    KafkaError,
    KafkaException,
    TopicPartition,
)
from rankstream.stream.kafka.records import Message
from rankstream.stream.telemetry.logs import Throttle

log = logging.getLogger(__name__)

_LEADERLESS_S = 2.0
"""How long a partition may have no leader before it counts as unavailable. An election is quicker."""
_FAILED_LOGINS = 3
"""In a row. A broker that stops during a login makes one fail too."""
_RECONNECTION_S = 10.0
_SILENCE_S = 2.0
_BATCH_SIZE = 500
_DENIALS = (KafkaError.TOPIC_AUTHORIZATION_FAILED, KafkaError.CLUSTER_AUTHORIZATION_FAILED)
_DISCONNECTIONS = (KafkaError._TRANSPORT, KafkaError._ALL_BROKERS_DOWN, KafkaError._TIMED_OUT)


class PartitionId(NamedTuple):
    """One partition of one topic."""

    topic: str
    partition: int


_Rebalance = Callable[[Any, list[Any]], None]


def _ignore(consumer: Any, partitions: list[Any]) -> None:
    pass


class _Subscription(NamedTuple):
    """The arguments of a consumer's `subscribe`."""

    topics: list[str]
    on_assign: _Rebalance
    on_revoke: _Rebalance
    on_lost: _Rebalance


class _Errors:
    """What a consumer has reported. As its `error_cb`, it must not refer to the consumer, or both are in a cycle."""

    def __init__(self, subject: str, group: str | None) -> None:
        self._subject, self._group = subject, group
        self.failure: Callable[[], Exception] | None = None
        """The maker of the error to raise, if the consumer cannot go on."""
        self.failed_logins = 0
        self.disconnections = 0

    def __call__(self, error: Any, topic: str | None = None) -> bool:
        """Note an error, and say whether that deals with it."""
        code, subject = error.code(), topic or self._subject
        self.disconnections += code in _DISCONNECTIONS
        if code != KafkaError._ALL_BROKERS_DOWN:
            self.failed_logins = self.failed_logins + 1 if code == KafkaError._AUTHENTICATION else 0
        if code == KafkaError.GROUP_AUTHORIZATION_FAILED:
            # librdkafka looks for the group of a reader that never joins one, too.
            if self._group:
                self.failure = partial(Denied, f"cannot read {subject} in the group {self._group}: {error.str()}")
        elif code in _DENIALS or self.failed_logins >= _FAILED_LOGINS:
            self.failure = self.failure or partial(Denied, f"cannot read {subject}: {error.str()}")
        elif error.fatal() or code == KafkaError._FATAL:
            self.failure = partial(Unavailable, f"the consumer of {subject} has failed: {error.str()}")
        else:
            return False
        return True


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
        self._kafka, self._subject = kafka, subject
        self._errors = _Errors(subject, group)
        self._warnings = Throttle(log)
        given = {"group.id": group, "enable.partition.eof": bounded, "fetch.wait.max.ms": fetch_wait_ms}
        properties |= {name: value for name, value in given.items() if value}
        self._connect = partial(kafka.consumer, error_cb=self._errors, **properties)
        self.consumer = self._connect()
        """Its client, which it replaces if that has lost the cluster for good."""
        self._subscription: _Subscription | None = None
        self._probed_disconnections = 0
        self._probe_due_s = math.inf
        self._checked_s = time.monotonic()

    @property
    def disconnections(self) -> int:
        """How often it has lost a broker, which may have lost records meanwhile."""
        return self._errors.disconnections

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

    def ends(self, topic: str, partitions: Sequence[int]) -> tuple[int, ...]:
        """The end of each partition, in one quick attempt."""
        return self._offsets(self.consumer.offsets_for_times, topic, partitions, OFFSET_END)

    def starts(self, topic: str, partitions: Sequence[int]) -> tuple[int, ...]:
        """The first offset that each partition still has."""
        return self._offsets(self.consumer.offsets_for_times, topic, partitions, OFFSET_BEGINNING)

    def committed(self, topic: str, partitions: Sequence[int]) -> tuple[int, ...]:
        """The offset that the reader's group has committed for each partition, or 0."""
        return self._offsets(self.consumer.committed, topic, partitions, OFFSET_END)

    def commits(self, topic: str, partitions: Sequence[int]) -> dict[int, int]:
        """The same, only for the partitions that have one."""
        found = self._ask(self.consumer.committed, topic, [TopicPartition(topic, number) for number in partitions])
        return {partition: found[partition] for partition in partitions if found[partition] >= 0}

    def offsets_at(self, topic: str, times_ms: Sequence[int], ends: Sequence[int]) -> tuple[int, ...]:
        """For each partition, the offset of its first record from its time or later, or else its end."""
        places = [TopicPartition(topic, partition, max(0, time_ms)) for partition, time_ms in enumerate(times_ms)]
        if self._kafka.is_embedded:  # It cannot search by time.
            return self.starts(topic, range(len(places)))
        found = self._ask(self.consumer.offsets_for_times, topic, places)
        return tuple(end if found[partition] < 0 else min(end, found[partition]) for partition, end in enumerate(ends))

    def _offsets(self, question: Callable[..., Any], topic: str, partitions: Sequence[int], at: int) -> tuple[int, ...]:
        found = self._ask(question, topic, [TopicPartition(topic, partition, at) for partition in partitions])
        return tuple(max(0, found[partition]) for partition in partitions)

    def _ask(self, question: Callable[..., Any], topic: str, places: list[Any]) -> dict[int, int]:
        try:
            found = question(places, _LEADERLESS_S)
            error = next((entry.error for entry in found if entry.error), None)
        except KafkaException as raised:
            error = raised.args[0]
        if error:
            refresh_leaders(self.consumer, topic)
            raise Unavailable(f"cannot read the offsets of {topic}: {error.str()}")
        return {entry.partition: entry.offset for entry in found}

    def assign(self, starts: Mapping[PartitionId, int]) -> None:
        """Read these places from these offsets on, and no others."""
        self.positions = dict(starts)
        self.consumer.assign([TopicPartition(*place, offset) for place, offset in starts.items()])

    def subscribe(
        self, topic: str, on_assign: _Rebalance, on_revoke: _Rebalance = _ignore, on_lost: _Rebalance = _ignore
    ) -> None:
        """Read the partitions of a topic that the group gives it."""
        self._subscription = _Subscription([topic], on_assign, on_revoke, on_lost)
        self.consumer.subscribe(*self._subscription)

    def replace_if_stuck(self) -> bool:
        """Replace a consumer that cannot reach a cluster which others can. Return whether it now has a connection."""
        kafka, stuck = self._kafka, self.consumer
        if kafka.is_reachable(stuck):
            return True
        if not kafka.is_reachable() or kafka.is_reachable(stuck):
            return False
        self._warnings.warning("stuck_consumer", f"the consumer of {self._subject} has lost Kafka, and is replaced")
        assigned = stuck.assignment()
        self.consumer = self._connect()
        if self._subscription:
            self._subscription.on_lost(stuck, assigned)
            stuck.subscribe(self._subscription.topics, _ignore, _ignore, _ignore)  # Closing it would call ours.
            self.consumer.subscribe(*self._subscription)
        else:
            places = (PartitionId(entry.topic, entry.partition) for entry in assigned)
            self.consumer.assign([TopicPartition(*place, self.positions[place]) for place in places])
        threading.Thread(target=stuck.close, name="rankstream-stuck-consumer", daemon=True).start()
        return True

    def _check_connection(self) -> None:
        """Note a disconnection that librdkafka has not reported.

        It drops every broker for good when metadata lists none (confluentinc/librdkafka#5301), as Kafka's does
        after a long pause. The question is not waited for, since its answer queues behind a fetch.
        """
        if time.monotonic() - self._checked_s < _SILENCE_S:
            return
        try:
            self.consumer.list_topics(self._kafka.settings.topic("requests"), 0.001)
        except KafkaException as error:
            self._errors.disconnections += error.args[0].code() == KafkaError._TRANSPORT
        self._checked_s = time.monotonic()

    def _probe_after_disconnection(self) -> None:
        """A consumer gets some time to connect again by itself."""
        if self.disconnections == self._probed_disconnections:
            return
        self._probe_due_s = min(self._probe_due_s, time.monotonic() + _RECONNECTION_S)
        if time.monotonic() > self._probe_due_s:
            if self.replace_if_stuck():
                self._probed_disconnections = self.disconnections
            self._probe_due_s = math.inf

    def take(self, timeout_s: float, count: int = _BATCH_SIZE) -> list[Message]:
        """The records that are waiting. Only the first is waited for, where `consume` would wait for all."""
        self._probe_after_disconnection()
        first = self.consumer.poll(timeout_s)
        if first is None:
            self._check_connection()
        else:
            self._checked_s = time.monotonic()
        records = []
        for message in [] if first is None else [first, *self.consumer.consume(count - 1, 0)]:
            if self._is_record(message):
                self.positions[PartitionId(message.topic(), message.partition())] = message.offset() + 1
                records.append(message)
        if self._errors.failure:
            raise self._errors.failure()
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
        error = message.error()
        if error is None:
            self._errors.failed_logins = 0
        elif error.code() == KafkaError._PARTITION_EOF:
            self.positions[PartitionId(message.topic(), message.partition())] = message.offset()
        elif not self._errors(error, message.topic()):
            self._warnings.warning("read_failed", f"{message.topic() or self._subject}: {error.str()}")
        return error is None

    def close(self) -> None:
        """Close the consumer, which leaves its group."""
        self.consumer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def offset_reader(kafka: Kafka, topic: str, group: str | None = None) -> Reader:
    """A reader for offsets alone, whose ends take in open transactions. Any other reader's stop at the oldest."""
    uncommitted: dict[str, Any] = {"isolation.level": "read_uncommitted"}
    return Reader(kafka, topic, group=group, **uncommitted)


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
