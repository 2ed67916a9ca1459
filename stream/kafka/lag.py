"""How many requests a consumer group has yet to answer."""

import time

from rankstream.features.errors import Denied, Unavailable
from rankstream.stream.kafka.cluster import (
    OFFSET_BEGINNING,
    OFFSET_END,
    Kafka,
    KafkaError,
    KafkaException,
    TopicPartition,
)
from rankstream.stream.kafka.reader import Reader, refresh_leaders

_ATTEMPT_S = 2.0


class LagReader:
    """A reader of a group's lag. It asks the brokers, so it is right for a worker that is stuck or gone."""

    def __init__(self, kafka: Kafka, group: str, timeout_s: float) -> None:
        self._topic, self._group, self._timeout_s = kafka.settings.topic("requests"), group, timeout_s
        self._reader = Reader(kafka, self._topic, group=group)

    def read(self, partitions: list[int]) -> dict[int, int]:
        """The lag of each of these partitions. Commits are a second apart."""
        if not partitions:
            return {}

        def at(offset: int) -> list[TopicPartition]:
            return [TopicPartition(self._topic, partition, offset) for partition in partitions]

        deadline = time.monotonic() + self._timeout_s
        while True:
            consumer = self._reader.consumer
            try:
                ends = [consumer.offsets_for_times(at(end), _ATTEMPT_S) for end in (OFFSET_BEGINNING, OFFSET_END)]
                found = [*ends, consumer.committed(at(0), self._timeout_s)]
                break
            except KafkaException as error:
                cause = f"cannot read the offsets of {self._group} in {self._topic}: {error.args[0].str()}"
                if error.args[0].code() == KafkaError.GROUP_AUTHORIZATION_FAILED:
                    raise Denied(cause) from None
            refresh_leaders(consumer, self._topic)
            if time.monotonic() > deadline:
                self._reader.replace_if_stuck()
                raise Unavailable(cause)
            time.sleep(0.05)
        first, end, committed = ({entry.partition: entry.offset for entry in entries} for entries in found)
        return {partition: max(0, end[partition] - max(first[partition], committed[partition])) for partition in end}

    def close(self) -> None:
        """Close its connection."""
        self._reader.close()
