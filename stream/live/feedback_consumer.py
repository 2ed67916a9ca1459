"""The consumer of feedback, which checks each event and passes it on to the events topic.

That topic is keyed by request, however the clients have partitioned theirs, so one reader sees a request's response
and each repeat of its events.
"""

import logging
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from rankstream.features.errors import Denied, Unavailable
from rankstream.ranking.formats.feedback import read_feedback
from rankstream.ranking.formats.msgpack_codec import MSGPACK
from rankstream.ranking.messages.errors import InvalidMessage
from rankstream.ranking.messages.problems import problem
from rankstream.stream.kafka.cluster import Kafka, KafkaException, TopicPartition
from rankstream.stream.kafka.output_producer import OutputProducer
from rankstream.stream.kafka.reader import PartitionId, Reader
from rankstream.stream.kafka.records import Message, arrival_ms
from rankstream.stream.kafka.routing import Output
from rankstream.stream.settings import EVENTS, Settings
from rankstream.stream.telemetry.logs import Throttle

log = logging.getLogger(__name__)

_BATCH_SIZE = 2_000
_POLL_S, _RETRY_S = 0.2, 1.0
_SETTINGS: dict[str, Any] = {
    "enable.auto.commit": True,
    "enable.auto.offset.store": False,
    "auto.commit.interval.ms": 250,
    # A group notices new partitions only with new metadata, which by default comes every five minutes.
    "topic.metadata.refresh.interval.ms": 2_000,
    "metadata.max.age.ms": 900_000,
}


def feedback_group(settings: Settings) -> str:
    """The consumer group that passes feedback on."""
    return f"{settings.prefix}.counters"


class FeedbackConsumer:
    """The thread that passes feedback on. It stores an offset only once the broker has the event or its dead letter."""

    def __init__(self, kafka: Kafka, producer: OutputProducer) -> None:
        self._kafka, self._producer = kafka, producer
        self._topic, self._events = map(kafka.settings.topic, ("feedback", EVENTS))
        self._stopping = threading.Event()
        self._warnings = Throttle(log)

    def run(self) -> None:
        """Pass events on until `stop` is called. A consumer that has failed is replaced."""
        while not self._stopping.is_set():
            try:
                self._consume()
            except Denied:
                raise
            except Unavailable as error:
                self._warnings.warning("feedback", f"{error}; trying again")
                self._stopping.wait(_RETRY_S)

    def _consume(self) -> None:
        with Reader(
            self._kafka, self._topic, group=feedback_group(self._kafka.settings), bounded=True, **_SETTINGS
        ) as reader:
            assigned: list[int] = []
            reader.subscribe(self._topic, lambda _, places: assigned.extend(place.partition for place in places))
            while not self._stopping.is_set():
                reader.positions = {}
                batch = reader.take(_POLL_S, _BATCH_SIZE)
                starts = dict(zip(assigned, reader.starts(self._topic, assigned), strict=True)) if assigned else {}
                commits = reader.commits(self._topic, assigned) if assigned else {}
                assigned.clear()
                has_lost_feedback = any(offset < starts[partition] for partition, offset in commits.items())
                # A partition that has had no record gets a commit too, or a later loss in it would not show.
                first_commits = {
                    PartitionId(self._topic, partition): start
                    for partition, start in starts.items()
                    if commits.get(partition, -1) < start
                }
                if self._passed_on(batch, has_lost_feedback):
                    _store(reader.consumer, first_commits | reader.positions)

    def stop(self) -> None:
        """Make `run` return."""
        self._stopping.set()

    def _passed_on(self, batch: Sequence[Message], has_lost_feedback: bool) -> bool:
        outputs, confirmed, expected = [], threading.Semaphore(0), 0
        if has_lost_feedback:  # A record with no value tells the counters of the gap.
            outputs.append(Output("record", self._events, b"lost feedback", None, []))
        for message in batch:
            try:
                time_ms = arrival_ms(message)
                event = read_feedback(self._plain(message), time_ms)
                value = MSGPACK.encode(event.identified(message.partition(), message.offset(), time_ms))
                outputs.append(Output("record", self._events, event.record_key, value, [], time_ms=time_ms or 0))
            except InvalidMessage as error:
                self._warnings.warning("invalid_feedback", f"{self._topic} offset {message.offset()}: {error}")
                self._producer.reject(message, problem("invalid_feedback", error), confirmed.release)
                expected += 1
            except Unavailable:
                return False
        if outputs:
            self._producer.record(outputs, confirmed.release, lambda: None)
            expected += 1
        while expected and not self._stopping.is_set():
            expected -= confirmed.acquire(timeout=_POLL_S)
        return not expected

    def _plain(self, message: Message) -> bytes | None:
        """It waits for the schema registry, and raises `Unavailable` only when the consumer is stopping."""
        while True:
            try:
                return self._kafka.schemas.plain(message.value(), "feedback")
            except Unavailable as error:
                self._warnings.warning("schema_unavailable", f"{error}; retrying, while {self._topic} keeps the events")
                if self._stopping.wait(_RETRY_S):
                    raise


def _store(consumer: Any, positions: dict[PartitionId, int]) -> None:
    for place, offset in positions.items():
        with suppress(KafkaException):  # A partition that was lost meanwhile is read again.
            consumer.store_offsets(offsets=[TopicPartition(*place, offset)])
