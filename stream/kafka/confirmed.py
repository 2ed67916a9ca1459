"""A producer for callers that wait until the broker has their records."""

from collections.abc import Iterable
from typing import Any

from rankstream.models.errors import Unavailable
from rankstream.stream.kafka.cluster import TIMEOUT_S, Kafka, KafkaException

_MOST_UNCONFIRMED = 20_000


class ConfirmedProducer:
    """A thread-safe producer. It raises `Unavailable` unless each record is confirmed."""

    def __init__(self, kafka: Kafka) -> None:
        self._producer = kafka.producer(**{"message.timeout.ms": round(TIMEOUT_S * 1000)})

    def send(self, topic: str, records: Iterable[tuple[bytes, bytes | None]]) -> int:
        """Send keys and values, and return how many there were."""
        results, count = list[Any](), 0
        try:
            for count, (key, value) in enumerate(records, 1):
                self._producer.produce(topic, value, key, on_delivery=lambda error, _: results.append(error))
                while count - len(results) >= _MOST_UNCONFIRMED:
                    self._producer.poll(0.01)
                if not count % _MOST_UNCONFIRMED and any(results[-2 * _MOST_UNCONFIRMED :]):
                    break
        except (BufferError, KafkaException) as error:
            cause = error.args[0].str() if isinstance(error, KafkaException) else error
            raise Unavailable(f"cannot write to {topic}: {cause}") from None
        while len(results) < count:  # Another thread's poll may serve our confirmations.
            self._producer.poll(0.01)
        if failure := next(filter(None, results), None):
            raise Unavailable(f"cannot write to {topic}: {failure.str()}")
        return count
