"""A producer that outlives its client's failures, and one for callers that wait until the broker has their records."""

import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from rankstream.features.errors import Unavailable
from rankstream.stream.kafka.cluster import TIMEOUT_S, Kafka, KafkaError, KafkaException

ANY_PARTITION = -1
_MOST_UNCONFIRMED = 20_000


class Producer:
    """A thread-safe producer that replaces its client when that has had a fatal error, or seems stuck.

    librdkafka fails a client's records with it, so each record's `on_delivery` is still called once.
    """

    def __init__(self, kafka: Kafka, defaults: dict[str, Any] | None = None, /, **properties: Any) -> None:
        self._kafka, self._defaults, self._properties = kafka, defaults, properties
        self._lock = threading.Lock()
        self._former_clients: list[Any] = []
        self._connect()

    def produce(self, *record: Any, **options: Any) -> None:
        """Queue a record, as confluent-kafka's `produce` does."""
        client = self._client
        try:
            client.produce(*record, **options)
        except KafkaException as error:
            if not _is_fatal(error):
                raise
            self._replace(client)
            self._client.produce(*record, **options)

    def poll(self, timeout_s: float) -> None:
        """Call `on_delivery` for the records that have been confirmed or have failed."""
        client = self._client
        try:
            client.poll(timeout_s)
        except KafkaException as error:
            if not _is_fatal(error):
                raise
            self._replace(client)
        if self._former_clients:
            self._drain_former_clients()

    def note_timeout(self) -> None:
        """Replace the client after a record has timed out, unless it is too new to be the cause."""
        if time.monotonic() - self._connected_s > TIMEOUT_S / 2:
            self._replace(self._client)

    def flush(self, timeout_s: float) -> None:
        """Wait until the queued records are sent."""
        with suppress(KafkaException):
            self._client.flush(timeout_s)

    def _connect(self) -> None:
        self._client = self._kafka.producer(self._defaults, **self._properties)
        self._connected_s = time.monotonic()

    def _replace(self, failed: Any) -> None:
        with self._lock:
            if self._client is failed:
                self._former_clients = [*self._former_clients, failed]
                self._connect()

    def _drain_former_clients(self) -> None:
        for client in self._former_clients:
            with suppress(KafkaException):
                client.poll(0)
        with self._lock:
            self._former_clients = [client for client in self._former_clients if len(client)]


def _is_fatal(error: KafkaException) -> bool:
    cause = error.args[0]
    return bool(cause.fatal() or cause.code() == KafkaError._FATAL)


class OutgoingRecord(NamedTuple):
    """A record for a `ConfirmedProducer`."""

    key: bytes
    value: bytes | None
    partition: int = ANY_PARTITION
    time_ms: int = 0
    """The record's time, where 0 is now."""


class ConfirmedProducer:
    """A thread-safe producer. It raises `Unavailable` unless each record is confirmed."""

    def __init__(self, kafka: Kafka, defaults: dict[str, Any] | None = None) -> None:
        self._producer = Producer(kafka, defaults, **{"message.timeout.ms": round(TIMEOUT_S * 1000)})

    def send(self, topic: str, records: Iterable[OutgoingRecord]) -> range:
        """Send records. It returns the offsets from the first one's to the last one's, which suits one partition."""
        deliveries = _Deliveries()
        try:
            for key, value, partition, time_ms in records:
                self._producer.produce(topic, value, key, partition, deliveries.note, timestamp=time_ms)
                deliveries.sent += 1
                while deliveries.waiting >= _MOST_UNCONFIRMED:
                    self._producer.poll(0.01)
                if deliveries.errors:
                    break
        except (BufferError, KafkaException) as error:
            cause = error.args[0].str() if isinstance(error, KafkaException) else error
            raise Unavailable(f"cannot write to {topic}: {cause}") from None
        while deliveries.waiting:  # Another thread's poll may serve our confirmations.
            self._producer.poll(0.01)
        if deliveries.errors:
            if deliveries.errors[0].code() == KafkaError._MSG_TIMED_OUT:
                self._producer.note_timeout()
            raise Unavailable(f"cannot write to {topic}: {deliveries.errors[0].str()}")
        return range(min(deliveries.offsets, default=0), max(deliveries.offsets, default=-1) + 1)


class _Deliveries:
    def __init__(self) -> None:
        self.sent = 0
        self.offsets: list[int] = []
        self.errors: list[Any] = []

    @property
    def waiting(self) -> int:
        return self.sent - len(self.offsets) - len(self.errors)

    def note(self, error: Any, message: Any) -> None:
        if error:
            self.errors.append(error)
        else:
            self.offsets.append(message.offset() or 0)
