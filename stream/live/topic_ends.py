"""The ends of the topics behind live data, which say what Redis must hold in order to be current."""

import time
from collections import deque
from contextlib import ExitStack
from typing import NamedTuple

from rankstream.stream.kafka.cluster import Kafka
from rankstream.stream.kafka.reader import offset_reader
from rankstream.stream.live.feedback_consumer import feedback_group
from rankstream.stream.live.forgotten import ForgottenReader
from rankstream.stream.settings import EVENTS

_MOST_SAMPLES = 600


class Sample(NamedTuple):
    """The offsets before which a topic has all that was sent up to some moment."""

    time_s: float
    """That moment, by `time.time`. It is 0 if no such moment is known."""
    topic_id: str
    ends: tuple[int, ...]
    forgotten: int = 0
    """The end of the topic of forgotten users."""
    upstream_lag: int = 0
    """The number of events that are still on their way to this topic."""


class Ends:
    """A source of samples. This base is that of data that comes from no topic, and so is never behind one."""

    def __init__(self) -> None:
        self._connections = ExitStack()

    def sample(self) -> Sample:
        """Take a sample."""
        return Sample(time.time(), "", ())

    def close(self) -> None:
        """Close its connections."""
        self._connections.close()


class TopicEnds(Ends):
    """The ends of one topic. They take in open transactions, which hold back all that comes after them."""

    def __init__(self, kafka: Kafka, topic: str, group: str | None = None) -> None:
        super().__init__()
        self._kafka, self.topic = kafka, topic
        self.reader = self._connections.enter_context(offset_reader(kafka, topic, group))

    def sample(self) -> Sample:
        now_s = time.time()
        identity = self._kafka.identity(self.topic)
        self.reader.take(0)  # It reports refused access.
        return Sample(now_s, identity.id, self.reader.ends(self.topic, range(identity.partitions)))


class EventEnds(TopicEnds):
    """The ends of the events topic. A sample is only as recent as the feedback that has been passed on to it."""

    def __init__(self, kafka: Kafka, forgotten: ForgottenReader) -> None:
        super().__init__(kafka, kafka.settings.topic(EVENTS))
        self._forgotten = forgotten
        self._feedback = TopicEnds(kafka, kafka.settings.topic("feedback"), feedback_group(kafka.settings))
        self._connections.callback(self._feedback.close)
        self._connections.callback(forgotten.close)
        self._unpassed: deque[Sample] = deque(maxlen=_MOST_SAMPLES)
        self._passed_s = 0.0

    def sample(self) -> Sample:
        forgotten_end = self._forgotten.catch_up(self.reader)
        upstream_lag = self._sample_feedback()
        return super().sample()._replace(time_s=self._passed_s, forgotten=forgotten_end, upstream_lag=upstream_lag)

    def _sample_feedback(self) -> int:
        """Note the latest moment whose feedback has all been passed on, and return how much has not."""
        feedback = self._feedback
        latest = feedback.sample()
        partitions = range(len(latest.ends))
        passed = feedback.reader.committed(feedback.topic, partitions) if any(latest.ends) else latest.ends

        def lag(sample: Sample) -> int:
            return sum(max(0, end - offset) for end, offset in zip(sample.ends, passed, strict=False))

        self._unpassed.append(latest)
        while self._unpassed and (not lag(self._unpassed[0]) or self._unpassed[0].topic_id != latest.topic_id):
            self._passed_s = self._unpassed.popleft().time_s
        return lag(latest)
