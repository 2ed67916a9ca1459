"""The reading of the learning loop's topics, from positions that the caller keeps up to their present ends."""

import logging
from collections.abc import Generator, Iterator, Mapping
from contextlib import suppress

from rankstream.features.errors import Unavailable
from rankstream.ranking.messages.arrivals import TABLES, Arrival, Fingerprint, ReadPosition, Skip
from rankstream.ranking.messages.errors import InvalidMessage
from rankstream.stream.kafka.cluster import TIMEOUT_S, Kafka
from rankstream.stream.kafka.reader import PartitionId, Reader
from rankstream.stream.kafka.records import Message, arrival_ms
from rankstream.stream.live.table_records import plain_key
from rankstream.stream.settings import EVENTS

log = logging.getLogger(__name__)

_LAST_RECORDS, _SEVERAL = 20, 3


def read_new(kafka: Kafka, positions: Mapping[tuple[str, int], ReadPosition]) -> Iterator[Arrival | Skip]:
    """The messages after these positions, with responses from every reply topic. It needs no consumer group."""
    return _Round(kafka, positions).read()


class _Round:
    def __init__(self, kafka: Kafka, positions: Mapping[tuple[str, int], ReadPosition]) -> None:
        self._kafka, self._positions, events = kafka, dict(positions), kafka.settings.topic(EVENTS)
        kafka.require(kafka.settings.topic("requests"))
        # A topic's end is taken before that of any whose records follow from its own, except that the events topic
        # is first: the log then has all the feedback that was passed on to it.
        self._kinds = ({events: EVENTS} if kafka.partitions(events) else {}) | kafka.kinds()
        self._kinds |= {topic: TABLES + name for name, topic in kafka.table_topics().items()}
        # These may be made anew, so their offsets go under their ids.
        renewable = (topic for topic, kind in self._kinds.items() if kind.startswith((TABLES, EVENTS)))
        self._ids = {topic: f"{topic} {kafka.identity(topic).id}" for topic in renewable}
        self._without_schemas: set[str] = set()
        self._read_again: set[PartitionId] = set()

    def read(self) -> Iterator[Arrival | Skip]:
        with Reader(self._kafka, self._kafka.settings.topic("*"), bounded=True, fetch_wait_ms=20) as reader:
            spans = reader.spans(self._kinds)
            yield from self._go_back_where_records_were_lost(reader, spans)
            for place, held in spans.items():
                spans[place] = yield from self._unread(place, held)
            # Responses' keys first, so that most events find them at once.
            for is_events in (True, False):
                some = {
                    place: span for place, span in spans.items() if (self._kinds[place.topic] == EVENTS) == is_events
                }
                yield from self._read_spans(reader, some)

    def _go_back_where_records_were_lost(self, reader: Reader, held: Mapping[PartitionId, range]) -> Iterator[Skip]:
        """A broker that loses its last records gives their offsets to others, which must not be passed over.

        A table is read again as a whole. Any other partition is read from the time of its last known record.
        """
        diverged = self._diverged(reader, held)
        for topic in sorted({place.topic for place in diverged}):
            log.warning("warning: %s has lost records that were collected, so it is read again", topic)
            is_table = self._kinds[topic].startswith(TABLES)
            places = sorted(place for place in held if place.topic == topic)
            last_records = [self._position(place).last_record for place in places]
            times_ms = [0 if is_table or not record else record.time_ms for record in last_records]
            offsets = reader.offsets_at(topic, times_ms, [held[place].stop for place in places])
            for place, offset in zip(places, offsets, strict=True):
                if is_table or place in diverged:
                    start = held[place].start if is_table else offset
                    yield self._skip(place, range(start))._replace(is_reset=True)
                    self._positions[self._name(topic), place.partition] = ReadPosition(start)
                    self._read_again.add(place)

    def _diverged(self, reader: Reader, held: Mapping[PartitionId, range]) -> set[PartitionId]:
        """The partitions that are shorter than they were, or that no longer have the record that was read last."""
        shorter = {place for place, span in held.items() if self._position(place).next_offset > span.stop}
        for topic in {place.topic for place in shorter} - self._ids.keys():
            raise Unavailable(
                f"{topic} is shorter than when it was last read: is this another cluster? Use a new folder"
            )
        last_records = {place: self._position(place).last_record for place in held.keys() - shorter}
        expected = {place: record for place, record in last_records.items() if record and record.offset in held[place]}
        spans = {place: range(record.offset, record.offset + 1) for place, record in expected.items()}
        found = {_place_of(message): self._arrival(message).fingerprint for message in reader.read(spans)}
        changed = {place for place, record in found.items() if record != expected[place]}
        missing = expected.keys() - found.keys()
        lost = {place for place in missing if not self._was_compacted(reader, place, expected[place], held[place].stop)}
        return shorter | changed | lost

    def _was_compacted(self, reader: Reader, place: PartitionId, record: Fingerprint, end: int) -> bool:
        """Whether a later record has the key of one that is missing."""
        later = map(self._arrival, reader.read({place: range(record.offset, end)}))
        return any(arrival.fingerprint.key_checksum == record.key_checksum for arrival in later)

    def _unread(self, place: PartitionId, held: range) -> Generator[Skip, None, range]:
        """The offsets to read of a partition. It first yields those that Kafka no longer has."""
        gone = range(self._position(place).next_offset, held.start)
        if gone:
            skip = self._skip(place, gone)
            if not skip.is_first_read:
                log.warning(
                    "warning: Kafka deleted %d messages of %s before they were collected", len(gone), place.topic
                )
            yield skip
        return range(max(gone.start, held.start), held.stop)

    def _read_spans(self, reader: Reader, spans: Mapping[PartitionId, range]) -> Iterator[Arrival | Skip]:
        following = {place: span.start for place, span in spans.items() if self._kinds[place.topic].startswith(TABLES)}
        for message in reader.read(spans):
            place, kind = _place_of(message), self._kinds[message.topic()]
            if kind != EVENTS and self._kafka.schemas.is_needed_for(message.value()):
                self._check_for_schemas(place.topic)
            if place in following:
                if message.offset() > following[place]:
                    yield self._skip(place, range(following[place], message.offset()))
                following[place] = message.offset() + 1
            yield self._arrival(message)
        for place, offset in following.items():
            if offset < spans[place].stop:
                yield self._skip(place, range(offset, spans[place].stop))._replace(is_at_end=True)

    def _name(self, topic: str) -> str:
        """The name under which a topic's positions are kept."""
        return self._ids.get(topic, topic)

    def _position(self, place: PartitionId) -> ReadPosition:
        return self._positions.get((self._name(place.topic), place.partition), ReadPosition(0))

    def _arrival(self, message: Message) -> Arrival:
        topic = message.topic()
        return as_arrival(self._kafka, self._kinds[topic], message)._replace(topic=self._name(topic))

    def _skip(self, place: PartitionId, offsets: range) -> Skip:
        name = self._name(place.topic)
        is_first_read = (name, place.partition) not in self._positions or place in self._read_again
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


def _place_of(message: Message) -> PartitionId:
    return PartitionId(message.topic(), message.partition())


def as_arrival(kafka: Kafka, kind: str, message: Message) -> Arrival:
    """A record as `collect` takes it, with no schema. A table's key that cannot be read is `None`."""
    key = None if kind.startswith(TABLES) else message.key()
    if kind.startswith(TABLES):
        with suppress(InvalidMessage):
            key = plain_key(kafka.schemas, message)
    value = kafka.schemas.readable(message.value(), kind)
    return Arrival(kind, message.topic(), message.partition(), message.offset(), arrival_ms(message), value, key)
