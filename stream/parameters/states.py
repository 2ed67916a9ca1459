"""The parameters topic: what each algorithm version should serve. Offsets order it, never clocks."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from rankstream.models.errors import InvalidMessage, Unavailable
from rankstream.models.wire import codec
from rankstream.models.wire.messages import DesiredState
from rankstream.stream.kafka import OFFSET_BEGINNING, TIMEOUT_S, Kafka, KafkaError, Message, TopicPartition, arrival_ms

Version = tuple[str, str]
"""An algorithm's name and version."""

_HISTORY = 100
_states = codec.Decoder(DesiredState)


class Event(NamedTuple):
    offset: int
    state: DesiredState


class StateLog:
    """Reads the topic to its end when it is made. It uses `assign()`, so every reader sees every event."""

    def __init__(self, kafka: Kafka, on_invalid: Callable[[Message, InvalidMessage], None] | None = None) -> None:
        self.latest: dict[Version, Event] = {}
        self._kafka, self._on_invalid = kafka, on_invalid
        self._topic = kafka.settings.topic("parameters")
        self.history: deque[tuple[int | None, DesiredState]] = deque(maxlen=_HISTORY)
        """With the times, oldest first. Compaction takes old ones from the topic."""
        self._next_offset = 0
        self._consumer = kafka.consumer(**{"enable.partition.eof": True, "auto.offset.reset": "earliest"})
        self.catch_up()

    def catch_up(self) -> None:
        if not self._kafka.partitions(self._topic):
            return
        end = self._kafka.offsets(self._consumer, self._topic, 0)[1]
        if not self._consumer.assignment():
            self._consumer.assign([TopicPartition(self._topic, 0, OFFSET_BEGINNING)])
        deadline = time.monotonic() + 6 * TIMEOUT_S
        while self._next_offset < end:
            if time.monotonic() > deadline:
                raise Unavailable(f"cannot read {self._topic} to its end")
            self.poll(0.2)

    def __enter__(self) -> "StateLog":
        return self

    def __exit__(self, *exception: object) -> None:
        self._consumer.close()

    def poll(self, timeout_s: float) -> Event | None:
        message = self._consumer.poll(timeout_s)
        if message is None:
            return None
        if message.error():
            if message.error().code() == KafkaError._PARTITION_EOF:
                self._next_offset = message.offset()
            return None
        self._next_offset = message.offset() + 1
        try:
            state = _states.decode(message.value())
        except InvalidMessage as error:
            if self._on_invalid:
                self._on_invalid(message, error)
            return None
        self.history.append((arrival_ms(message), state))
        event = Event(message.offset(), state)
        self.latest = self.latest | {(state.algorithm, state.version): event}
        return event

    def emit(self, state: DesiredState) -> Event:
        results: list[tuple[Any, Message]] = []
        producer = self._kafka.producer(**{"message.timeout.ms": 3 * TIMEOUT_S * 1000})
        key = f"{state.algorithm}/{state.version}"
        producer.produce(self._topic, codec.encode(state), key, 0, lambda *result: results.append(result))
        producer.flush()
        ((error, message),) = results
        if error:
            raise Unavailable(f"cannot write to {self._topic}: {error.str()}")
        event = Event(message.offset(), state)
        self.latest = self.latest | {(state.algorithm, state.version): event}
        return event
