"""Questions about the past of the events topic, which a writer of counters asks when it starts."""

from collections.abc import Sequence
from functools import cached_property

from rankstream.stream.kafka.cluster import TIMEOUT_S, Kafka
from rankstream.stream.kafka.reader import PartitionId, Reader
from rankstream.stream.kafka.records import arrival_ms
from rankstream.stream.live.topic_ends import Sample
from rankstream.stream.settings import EVENTS


class EventTopic:
    """The events topic, as of one sample."""

    def __init__(self, kafka: Kafka, sample: Sample) -> None:
        self.name, self.id, self.ends = kafka.settings.topic(EVENTS), sample.topic_id, sample.ends
        self._reader = Reader(kafka, self.name, bounded=True, fetch_wait_ms=5)

    @cached_property
    def starts(self) -> tuple[int, ...]:
        """The first offset that each partition still has."""
        return self.starts_now()

    def starts_now(self) -> tuple[int, ...]:
        """The same, asked for again."""
        return self._reader.starts(self.name, range(len(self.ends)))

    def offsets_at(self, times_ms: int | Sequence[int]) -> tuple[int, ...]:
        """The offset of each partition's first record from a time or later, or else its end."""
        times_ms = [times_ms] * len(self.ends) if isinstance(times_ms, int) else times_ms
        return self._reader.offsets_at(self.name, times_ms, self.ends)

    def times_around(self, offsets: Sequence[int]) -> list[int | None]:
        """For each partition, the earliest time of its records just before and at an offset, if it has either."""
        spans = {
            PartitionId(self.name, partition): range(max(start, offset - 1), min(end, offset + 1))
            for partition, (start, offset, end) in enumerate(zip(self.starts, offsets, self.ends, strict=True))
        }
        times_ms: list[list[int]] = [[] for _ in offsets]
        for message in self._reader.read(spans, TIMEOUT_S):
            times_ms[message.partition()].append(arrival_ms(message) or 0)
        return [min(of_partition, default=None) for of_partition in times_ms]

    def close(self) -> None:
        """Close its connection."""
        self._reader.close()
