"""The ends of the topics behind live data, which say what Redis must hold in order to be current."""

import time
from collections import deque
from contextlib import suppress
from typing import NamedTuple

from rankstream.models.errors import Unavailable
from rankstream.stream.ingest.feedback_consumer import feedback_group
from rankstream.stream.kafka.cluster import TIMEOUT_S, Kafka
from rankstream.stream.kafka.reader import PartitionId, Reader
from rankstream.stream.settings import EVENTS, FORGOTTEN

_LAYOUT_S = 5.0
_MOST_SAMPLES = 600


class Sample(NamedTuple):
    """The offsets before which a topic has all that was sent up to some moment."""

    time_s: float
    """That moment, by `time.time`."""
    origin: str
    offsets: tuple[int, ...]
    forgotten: int = 0
    """The end of the topic of forgotten users."""
    upstream_lag: int = 0
    """The number of events that are still on their way to this topic."""


class Ends:
    """A source of samples. This base is that of data that comes from no topic, and so is never behind one."""

    latest: Sample | None = None
    sampled_s = 0.0
    """When that was taken, by `time.time`."""

    def sample(self) -> Sample:
        """Take a sample, which becomes `latest`."""
        self.sampled_s, self.latest = time.time(), self._sample()
        return self.latest

    def _sample(self) -> Sample:
        return Sample(time.time(), "", ())

    def close(self) -> None:
        """Close its connections."""


class TopicEnds(Ends):
    """The ends of one topic."""

    def __init__(self, kafka: Kafka, topic: str, group: str | None = None) -> None:
        self._kafka, self.topic, self.reader = kafka, topic, Reader(kafka, topic, group=group)
        self._origin, self.partitions, self._due = "", list[int](), 0.0

    def _sample(self) -> Sample:
        if (now := time.time()) > self._due:
            self._origin, self.partitions = self._kafka.topic_id(self.topic), self._kafka.require(self.topic)
            self._due = now + _LAYOUT_S
        self.reader.take(0)  # It reports refused access.
        return Sample(now, self._origin, self.reader.offsets(self.topic, self.partitions))

    def close(self) -> None:
        self.reader.close()


class EventEnds(TopicEnds):
    """The ends of the events topic. A sample is only as recent as the feedback that has been passed on to it.

    It also follows the forgotten users, and puts each one's hash and time into `forgotten`.
    """

    def __init__(self, kafka: Kafka, forgotten: dict[str, int]) -> None:
        super().__init__(kafka, kafka.settings.topic(EVENTS))
        self._feedback = TopicEnds(kafka, kafka.settings.topic("feedback"), feedback_group(kafka.settings))
        self._sent: deque[Sample] = deque(maxlen=_MOST_SAMPLES)
        self._passed_s = 0.0
        self._forgotten, self._place = forgotten, PartitionId(kafka.settings.topic(FORGOTTEN), 0)
        self._tombstones = Reader(kafka, self._place.topic, bounded=True)
        self._tombstones.assign({self._place: 0})

    def _sample(self) -> Sample:
        forgotten, feedback = self._read_forgotten(), self._feedback
        self._sent.append(sent := feedback.sample())
        passed = (
            feedback.reader.offsets(feedback.topic, feedback.partitions, committed=True) if any(sent.offsets) else ()
        )

        def lag(sample: Sample) -> int:
            return sum(max(0, end - offset) for end, offset in zip(sample.offsets, passed, strict=False))

        while self._sent and (not lag(self._sent[0]) or self._sent[0].origin != sent.origin):
            self._passed_s = self._sent.popleft().time_s
        return super()._sample()._replace(time_s=self._passed_s, forgotten=forgotten, upstream_lag=lag(sent))

    def _read_forgotten(self) -> int:
        reader, deadline = self._tombstones, time.monotonic() + TIMEOUT_S
        (end,) = self.reader.offsets(self._place.topic, [0])
        while reader.positions[self._place] < end:
            if time.monotonic() > deadline:
                raise Unavailable(f"cannot read {self._place.topic} to its end")
            for message in reader.take(0.1):
                with suppress(ValueError):
                    self._forgotten[(message.key() or b"").decode()] = int(message.value() or b"")
        return end

    def close(self) -> None:
        super().close()
        self._feedback.close()
        self._tombstones.close()
