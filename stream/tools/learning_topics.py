"""The reading of the learning loop's topics, from offsets that the caller keeps up to their present ends."""

import logging
from collections.abc import Generator, Iterator, Mapping
from contextlib import suppress

from rankstream.models.errors import InvalidMessage, Unavailable
from rankstream.models.wire.messages import TABLES, Arrival, Skip
from rankstream.stream.kafka.cluster import TIMEOUT_S, Kafka
from rankstream.stream.kafka.reader import PartitionId, Reader
from rankstream.stream.kafka.records import Message, arrival_ms
from rankstream.stream.live.table_records import plain_key
from rankstream.stream.settings import EVENTS

log = logging.getLogger(__name__)

_LAST_RECORDS, _SEVERAL = 20, 3


def read_new(kafka: Kafka, offsets: Mapping[tuple[str, int], int]) -> Iterator[Arrival | Skip]:
    """The messages after these offsets, with responses from every reply topic. It needs no consumer group."""
    return _Round(kafka, offsets).read()


class _Round:
    def __init__(self, kafka: Kafka, offsets: Mapping[tuple[str, int], int]) -> None:
        self._kafka, self._offsets, events = kafka, offsets, kafka.settings.topic(EVENTS)
        kafka.require(kafka.settings.topic("requests"))
        # A topic's end is taken before that of any whose records follow from its own, except that the events topic
        # is first: the log then has all the feedback that was passed on to it.
        self._kinds = ({events: EVENTS} if kafka.partitions(events) else {}) | kafka.kinds()
        self._kinds |= {topic: TABLES + name for name, topic in kafka.table_topics().items()}
        # These may be made anew, so their offsets go under their ids.
        renewable = (topic for topic, kind in self._kinds.items() if kind.startswith((TABLES, EVENTS)))
        self._ids = {topic: f"{topic} {kafka.identity(topic).id}" for topic in renewable}
        self._without_schemas: set[str] = set()

    def read(self) -> Iterator[Arrival | Skip]:
        with Reader(self._kafka, self._kafka.settings.topic("*"), bounded=True, fetch_wait_ms=20) as reader:
            spans = reader.spans(self._kinds)
            for place, held in spans.items():
                spans[place] = yield from self._unread(place, held)
            # Responses' keys first, so that most events find them at once.
            for is_events in (True, False):
                some = {
                    place: span for place, span in spans.items() if (self._kinds[place.topic] == EVENTS) == is_events
                }
                yield from self._read_spans(reader, some)

    def _unread(self, place: PartitionId, held: range) -> Generator[Skip, None, range]:
        """The offsets to read of a partition. It first yields those that Kafka no longer has."""
        known = self._offsets.get((self._ids.get(place.topic, place.topic), place.partition))
        if known is not None and known > held.stop:
            if place.topic not in self._ids:
                raise Unavailable(
                    f"{place.topic} is shorter than when it was last read: is this another cluster? Use a new folder"
                )
            log.warning("warning: %s has lost records, so it is read again", place.topic)
            yield self._skip(place, range(held.start))._replace(is_reset=True)
            return held
        if (known or 0) < held.start:
            if known is not None:
                lost = held.start - known
                log.warning("warning: Kafka deleted %d messages of %s before they were collected", lost, place.topic)
            yield self._skip(place, range(known or 0, held.start))
        return range(max(known or 0, held.start), held.stop)

    def _read_spans(self, reader: Reader, spans: Mapping[PartitionId, range]) -> Iterator[Arrival | Skip]:
        following = {place: span.start for place, span in spans.items() if self._kinds[place.topic].startswith(TABLES)}
        for message in reader.read(spans):
            place, kind = PartitionId(message.topic(), message.partition()), self._kinds[message.topic()]
            if kind != EVENTS and self._kafka.schemas.is_needed_for(message.value()):
                self._check_for_schemas(place.topic)
            if place in following:
                if message.offset() > following[place]:
                    yield self._skip(place, range(following[place], message.offset()))
                following[place] = message.offset() + 1
            yield as_arrival(self._kafka, kind, message)._replace(topic=self._ids.get(place.topic, place.topic))
        for place, offset in following.items():
            if offset < spans[place].stop:
                yield self._skip(place, range(offset, spans[place].stop))._replace(is_at_end=True)

    def _skip(self, place: PartitionId, offsets: range) -> Skip:
        name = self._ids.get(place.topic, place.topic)
        is_first_read = (name, place.partition) not in self._offsets
        return Skip(self._kinds[place.topic], name, place.partition, offsets, is_first_read)

    def _check_for_schemas(self, topic: str) -> None:
        """Raise if a message that starts like one with a schema is the rule on its topic, and not a stray one.

        Skipping all such messages would lose them. Only workers write responses, so one of those is proof.
        """
        if topic in self._without_schemas:
            return
        responses = [other for other, kind in self._kinds.items() if kind == "responses"]
        is_about_requests = self._kinds[topic] in ("requests", "responses", "audits")
        with_schema, total = self._count_schemas([topic])
        is_usual = with_schema >= _SEVERAL and 2 * with_schema > total
        if is_usual or (is_about_requests and topic not in responses and self._count_schemas(responses)[0]):
            raise Unavailable(f"the messages of {topic} have schemas; give --schema-registry URL, or none to skip them")
        self._without_schemas.add(topic)

    def _count_schemas(self, topics: list[str]) -> tuple[int, int]:
        """How many of the last records of some topics seem to have a schema, and how many were looked at."""
        with Reader(self._kafka, topics[0], bounded=True, fetch_wait_ms=20) as reader:
            spans = {place: span[-_LAST_RECORDS:] for place, span in reader.spans(topics).items()}
            verdicts = [self._kafka.schemas.is_needed_for(message.value()) for message in reader.read(spans, TIMEOUT_S)]
        return sum(verdicts), len(verdicts)


def as_arrival(kafka: Kafka, kind: str, message: Message) -> Arrival:
    """A record as `collect` takes it, with no schema. A table's key that cannot be read is `None`."""
    key = None if kind.startswith(TABLES) else message.key()
    if kind.startswith(TABLES):
        with suppress(InvalidMessage):
            key = plain_key(kafka.schemas, message)
    value = kafka.schemas.readable(message.value(), kind)
    return Arrival(kind, message.topic(), message.partition(), message.offset(), arrival_ms(message), value, key)
