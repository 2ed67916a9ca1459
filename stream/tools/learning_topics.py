"""The reading of the learning loop's topics, from offsets that the caller keeps up to their present ends."""

import logging
from collections.abc import Iterator, Mapping

from rankstream.models.errors import Unavailable
from rankstream.models.wire.messages import TABLES, Arrival
from rankstream.stream.kafka.cluster import Kafka, Message, arrival_ms
from rankstream.stream.kafka.reader import Reader

log = logging.getLogger(__name__)


def read_new(kafka: Kafka, offsets: Mapping[tuple[str, int], int]) -> Iterator[Arrival]:
    """The messages after these offsets, with responses from every reply topic. It needs no consumer group."""
    tables = {topic: TABLES + name for name, topic in kafka.table_topics().items()}
    # A table's topic may be made anew, so its offsets go under its id.
    kinds, ids = kafka.kinds() | tables, {topic: f"{topic} {kafka.topic_id(topic)}" for topic in tables}
    kafka.require(kafka.settings.topic("requests"))
    with Reader(kafka, kafka.settings.topic("*"), bounded=True, fetch_wait_ms=20) as reader:
        # Requests first: whatever answers one of them then has a later end, or comes in a later round.
        spans = reader.spans(kinds)
        for place, span in spans.items():
            start = offsets.get((ids.get(place.topic, place.topic), place.partition), span.start)
            if start > span.stop:
                raise Unavailable(
                    f"{place.topic} is shorter than when it was last read: is this another cluster? Use a new folder"
                )
            if start < span.start:
                lost = span.start - start
                log.warning("warning: Kafka deleted %d messages of %s before they were collected", lost, place.topic)
            spans[place] = range(max(start, span.start), span.stop)
        for message in reader.read(spans):
            kafka.schemas.fetch_for([message.value()])
            arrival = as_arrival(kafka, kinds[message.topic()], message)
            yield arrival._replace(topic=ids[arrival.topic]) if arrival.topic in ids else arrival


def as_arrival(kafka: Kafka, kind: str, message: Message) -> Arrival:
    """A record as `collect` takes it, with no schema."""
    return Arrival(
        kind,
        message.topic(),
        message.partition(),
        message.offset(),
        arrival_ms(message),
        kafka.schemas.readable(message.value(), kind),
        kafka.schemas.plain_key(message.key()) if kind.startswith(TABLES) else message.key(),
    )
