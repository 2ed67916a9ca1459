"""The search for recent requests on the topics. Kafka has no index by id, so it reads backwards for a limited time."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial

from rankstream.models.errors import Unavailable
from rankstream.models.wire.decoder import read_envelope
from rankstream.models.wire.messages import Arrival
from rankstream.stream.kafka.cluster import TIMEOUT_S, Kafka, KafkaException, TopicPartition
from rankstream.stream.kafka.reader import PartitionId, Reader
from rankstream.stream.tools.learning_topics import as_arrival

SEARCH_S = 5.0
_FIRST_STEP, _LARGEST_STEP = 64, 8_192
_AUDIT_WITHIN_MS = 60_000


def latest(kafka: Kafka, kind: str, count: int) -> list[Arrival]:
    """The latest `requests` or `responses`, the newest first."""
    with closing(_BackwardReader(kafka, kind)) as topics:
        return sorted(topics.step(count), key=_recency, reverse=True)[:count]


def recall(kafka: Kafka, request_id: str) -> list[Arrival]:
    """The latest response of this id, and then what is found of its request and its audit."""
    responses = _search(kafka, "responses", request_id)
    if not responses:
        return []
    response = max(responses, key=_recency)
    # An id may have been used before, so its latest request comes first.
    requests = sorted(_search(kafka, "requests", request_id), key=_recency)[::-1]
    return [response, *requests, *_search(kafka, "audits", request_id, response.time_ms)]


def _recency(arrival: Arrival) -> tuple[int, int]:
    return arrival.time_ms or 0, arrival.offset


def _search(kafka: Kafka, kind: str, request_id: str, near_ms: int | None = None) -> list[Arrival]:
    """It goes one step past the first match, for the other parts of an audit."""
    found, size, deadline = list[Arrival](), _FIRST_STEP, time.monotonic() + SEARCH_S
    with closing(_BackwardReader(kafka, kind, near_ms)) as topics:
        while topics.unread and time.monotonic() < deadline:
            is_last = bool(found)
            for arrival in topics.step(_FIRST_STEP if is_last else size):
                if str(read_envelope(arrival.value).id) == request_id:
                    found.append(arrival)
                if time.monotonic() > deadline:
                    break
            if is_last or (found and kind != "audits"):
                break
            size = min(4 * size, _LARGEST_STEP)
    return found


class _BackwardReader:
    """Reads all the topics of one kind from their ends, or only the time around `near_ms`."""

    def __init__(self, kafka: Kafka, kind: str, near_ms: int | None = None) -> None:
        self._as_arrival = partial(as_arrival, kafka, kind)
        self._reader = Reader(kafka, kafka.settings.topic(kind), bounded=True, fetch_wait_ms=5)
        spans = self._reader.spans(topic for topic, role in kafka.kinds().items() if role == kind)
        if near_ms and spans and not kafka.is_embedded:
            firsts, ends = (self._offsets_at(list(spans), near_ms + sign * _AUDIT_WITHIN_MS) for sign in (-1, 1))
            spans = {at: range(firsts.get(at, span.stop), ends.get(at, span.stop)) for at, span in spans.items()}
        self.unread = {place: span for place, span in spans.items() if span}

    def step(self, size: int) -> Iterator[Arrival]:
        """The last `size` unread messages of each partition."""
        wanted = {place: offsets[-size:] for place, offsets in self.unread.items()}
        self.unread = {place: offsets[:-size] for place, offsets in self.unread.items() if offsets[:-size]}
        return map(self._as_arrival, self._reader.read(wanted, TIMEOUT_S))

    def close(self) -> None:
        self._reader.close()

    def _offsets_at(self, places: Sequence[PartitionId], time_ms: int) -> dict[PartitionId, int]:
        """Without the partitions that have nothing so late."""
        try:
            found = self._reader.consumer.offsets_for_times([TopicPartition(*at, time_ms) for at in places], TIMEOUT_S)
        except KafkaException as error:
            raise Unavailable(f"cannot read {places[0][0]}: {error.args[0].str()}") from None
        return {PartitionId(entry.topic, entry.partition): entry.offset for entry in found if entry.offset >= 0}
