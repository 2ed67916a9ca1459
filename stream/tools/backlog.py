"""How many requests a consumer group has yet to answer."""

from rankstream.models.errors import Denied, Unavailable
from rankstream.stream.kafka import OFFSET_BEGINNING, OFFSET_END, Kafka, KafkaError, KafkaException, TopicPartition


class Backlog:
    """It asks the brokers, so it is right for a worker that is stuck, or gone. Commits are a second apart."""

    def __init__(self, kafka: Kafka, group: str, timeout_s: float) -> None:
        self._topic, self._group, self._timeout_s = kafka.settings.topic("requests"), group, timeout_s
        self._consumer = kafka.consumer(**{"group.id": group})

    def read(self, partitions: list[int]) -> dict[int, int]:
        if not partitions:
            return {}

        def at(offset: int) -> list[TopicPartition]:
            return [TopicPartition(self._topic, partition, offset) for partition in partitions]

        try:
            found = [
                *(self._consumer.offsets_for_times(at(end), self._timeout_s) for end in (OFFSET_BEGINNING, OFFSET_END)),
                self._consumer.committed(at(0), self._timeout_s),
            ]
        except KafkaException as error:
            kind = Denied if error.args[0].code() == KafkaError.GROUP_AUTHORIZATION_FAILED else Unavailable
            raise kind(f"cannot read the offsets of {self._group} in {self._topic}: {error.args[0].str()}") from None
        first, end, committed = ({entry.partition: entry.offset for entry in entries} for entries in found)
        return {partition: max(0, end[partition] - max(first[partition], committed[partition])) for partition in end}

    def close(self) -> None:
        self._consumer.close()
