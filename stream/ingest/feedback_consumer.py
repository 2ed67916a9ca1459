"""The consumer of feedback, which checks each event and passes it on to the events topic.

That topic is keyed by request, however the clients have partitioned theirs, so one reader sees a request's response
and each repeat of its events.
"""

import logging
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from rankstream.models.errors import InvalidMessage, Unavailable
from rankstream.models.wire.feedback import read_feedback
from rankstream.models.wire.msgpack_codec import MSGPACK
from rankstream.models.wire.problems import problem
from rankstream.stream.kafka.cluster import Kafka, KafkaException, Message, TopicPartition, arrival_ms
from rankstream.stream.kafka.producer import OutputProducer
from rankstream.stream.kafka.reader import PartitionId, Reader
from rankstream.stream.kafka.routing import Output
from rankstream.stream.settings import EVENTS, Settings
from rankstream.stream.telemetry.logs import Throttle

log = logging.getLogger(__name__)

_BATCH_SIZE = 2_000
_POLL_S, _RETRY_S = 0.2, 1.0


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
        """Pass events on until `stop` is called."""
        commits: dict[str, Any] = {
            "enable.auto.commit": True,
            "enable.auto.offset.store": False,
            "auto.commit.interval.ms": 250,
        }
        with Reader(
            self._kafka, self._topic, group=feedback_group(self._kafka.settings), bounded=True, **commits
        ) as reader:
            reader.consumer.subscribe([self._topic])
            while not self._stopping.is_set():
                reader.positions = {}
                if self._passed_on(reader.take(_POLL_S, _BATCH_SIZE)):
                    _store(reader.consumer, reader.positions)

    def stop(self) -> None:
        """Make `run` return."""
        self._stopping.set()

    def _passed_on(self, batch: Sequence[Message]) -> bool:
        outputs, confirmed, expected = [], threading.Semaphore(0), 0
        for message in batch:
            try:
                event = read_feedback(self._plain(message), time_ms := arrival_ms(message))
                key, value = str(event.request).encode(), MSGPACK.encode(event)
                outputs.append(Output("record", self._events, key, value, [], time_ms=time_ms or 0))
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
