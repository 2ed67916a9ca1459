"""The search for recent requests on the topics. Kafka has no index by id, so it reads backwards for a limited time."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import groupby
from typing import NamedTuple

from rankstream.features.errors import Unavailable
from rankstream.features.runtime.versions import place_of
from rankstream.ranking.formats.decoder import read_envelope
from rankstream.ranking.messages.arrivals import TABLES, Arrival
from rankstream.stream.kafka.cluster import TIMEOUT_S, Kafka, KafkaException, TopicPartition
from rankstream.stream.kafka.reader import PartitionId, Reader
from rankstream.stream.tools.learning_topics import as_arrival

SEARCH_S = 5.0
_FIRST_STEP, _LARGEST_STEP, _READ_ON = 64, 8_192, 5_000
_SKEW_MS, _WITHIN_MS = 5_000, 60_000
_ROWS_A_STEP = 1_000


def latest(kafka: Kafka, kind: str, count: int) -> list[Arrival]:
    """The latest `requests` or `responses`, the newest first."""
    with closing(_SteppingReader(kafka, kind)) as topics:
        return sorted(topics.step(count), key=_recency, reverse=True)[:count]


class Recalled(NamedTuple):
    """What the topics have of one request."""

    arrivals: list[Arrival]
    """The response, and then the request and the parts of the audit that were found."""
    answers: list[Arrival]
    """All the responses to it that were found, in order."""


def recall(kafka: Kafka, request_id: str, attempt: str | None = None) -> Recalled | None:
    """The response of this `attempt` with its request, or else the latest request of this id with its first one."""

    def is_named(arrival: Arrival) -> bool:
        return attempt is None or attempt.encode() in (arrival.value or b"")

    responses = _search(kafka, "responses", request_id, is_named)
    named = max(filter(is_named, responses), key=_recency, default=None)
    if not named:
        return None
    requests = sorted(_search(kafka, "requests", request_id, lambda a: _recency(a) <= _recency(named)), key=_recency)
    # An id may have been used for another request too. A copy with the same content is only a client's retry.
    versions = [next(copies) for _, copies in groupby(requests, lambda arrival: arrival.value)]
    number = max(0, sum((version.time_ms or 0) <= (named.time_ms or 0) for version in versions) - 1)
    request, later = versions[number : number + 1], versions[number + 1 : number + 2]
    responses += _search(kafka, "responses", request_id, since_ms=request[0].time_ms) if request else []
    since, until = request[0].time_ms if number else 0, later[0].time_ms if later else None
    answers = {named, *(a for a in responses if (since or 0) <= (a.time_ms or 0) < (until or math.inf))}
    in_order = sorted(answers, key=_recency)
    answer = named if attempt else in_order[0]
    return Recalled([answer, *request, *_search(kafka, "audits", request_id, since_ms=answer.time_ms)], in_order)


def recall_rows(kafka: Kafka, table: str, versions: Iterable[int]) -> Iterator[Arrival]:
    """The records of these versions of a live table's rows, as far as its topic still has them."""
    topic, wanted = kafka.settings.topic(role := TABLES + table), set(map(place_of, versions))
    left, deadline = sorted(wanted), time.monotonic() + SEARCH_S
    with Reader(kafka, topic, bounded=True, fetch_wait_ms=5) as reader:
        spans = {place.partition: span for place, span in reader.spans([topic]).items()}
        while (left := [at for at in left if at[1] in spans.get(at[0], ())]) and time.monotonic() < deadline:
            firsts = dict(reversed(left))
            some = {at: range(first, min(first + _ROWS_A_STEP, spans[at].stop)) for at, first in firsts.items()}
            for message in reader.read({PartitionId(topic, at): span for at, span in some.items()}, TIMEOUT_S):
                if (message.partition(), message.offset()) in wanted:
                    yield as_arrival(kafka, role, message)
            left = [(at, offset) for at, offset in left if offset not in some[at]]


def _recency(arrival: Arrival) -> tuple[int, int]:
    return arrival.time_ms or 0, arrival.offset


def _search(
    kafka: Kafka, kind: str, request_id: str, is_wanted: Callable[[Arrival], bool] = bool, since_ms: int | None = None
) -> list[Arrival]:
    """The messages of this id. It reads on past one that is wanted, for earlier copies or an audit's other parts."""
    found, size, deadline = list[Arrival](), _FIRST_STEP, time.monotonic() + SEARCH_S
    left = 1 if since_ms else _READ_ON
    with closing(_SteppingReader(kafka, kind, since_ms)) as topics:
        while topics.unread and left > 0 and time.monotonic() < deadline:
            has_match = any(map(is_wanted, found))
            for arrival in topics.step(max(_FIRST_STEP, left // len(topics.unread)) if has_match else size):
                left -= has_match
                if str(read_envelope(arrival.value).id) == request_id:
                    found.append(arrival)
                if time.monotonic() > deadline:
                    break
            size = min(4 * size, _LARGEST_STEP)
    return found


class _SteppingReader:
    """A reader of all the topics of one kind: backwards from their ends, or forwards from just before `since_ms`."""

    def __init__(self, kafka: Kafka, kind: str, since_ms: int | None = None) -> None:
        self._as_arrival = partial(as_arrival, kafka, kind)
        self._reader = Reader(kafka, kafka.settings.topic(kind), bounded=True, fetch_wait_ms=5)
        spans = self._reader.spans(topic for topic, role in kafka.kinds().items() if role == kind)
        self._is_forward = bool(since_ms and spans and not kafka.is_embedded)
        if since_ms and self._is_forward:
            firsts, ends = (self._offsets_at(list(spans), since_ms + shift) for shift in (-_SKEW_MS, _WITHIN_MS))
            spans = {at: range(firsts.get(at, span.stop), ends.get(at, span.stop)) for at, span in spans.items()}
        self.unread = {place: span for place, span in spans.items() if span}

    def step(self, size: int) -> Iterator[Arrival]:
        """The next `size` unread messages of each partition."""
        read, left = (slice(size), slice(size, None)) if self._is_forward else (slice(-size, None), slice(-size))
        wanted = {place: offsets[read] for place, offsets in self.unread.items()}
        self.unread = {place: offsets[left] for place, offsets in self.unread.items() if offsets[left]}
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
