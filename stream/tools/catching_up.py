"""Reads the topics of the learning loop, from offsets that the caller keeps up to their present ends."""

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import closing

from rankstream.models.errors import Unavailable
from rankstream.models.wire.messages import Arrival
from rankstream.stream.kafka import OFFSET_BEGINNING, Kafka, TopicPartition, arrival_ms

log = logging.getLogger(__name__)

_SILENCE_S = 60


def read_new(kafka: Kafka, offsets: Mapping[tuple[str, int], int]) -> Iterator[Arrival]:
    """Responses come from every reply topic. It needs no consumer group."""
    settings, kinds = kafka.settings, kafka.kinds()
    if not kafka.partitions(settings.topic("requests")):
        raise Unavailable(f"there is no topic {settings.topic('requests')}; a worker creates it")
    with closing(kafka.consumer(**{"enable.partition.eof": True, "fetch.wait.max.ms": 20})) as consumer:
        # Requests first: whatever answers one of them then has a later end, or comes in a later round.
        places = [(topic, partition) for topic in kinds for partition in kafka.partitions(topic)]
        spans = {place: kafka.offsets(consumer, *place) for place in places}
        for place, (first, end) in spans.items():
            if offsets.get(place, 0) > end:
                raise Unavailable(
                    f"{place[0]} is shorter than when it was last read: is this another cluster? Use a new folder"
                )
            if lost := max(0, first - offsets.get(place, first)):
                log.warning("warning: Kafka deleted %d messages of %s before they were collected", lost, place[0])
        ends = {place: end for place, (first, end) in spans.items() if end > max(first, offsets.get(place, 0))}
        consumer.assign([TopicPartition(*place, offsets.get(place, OFFSET_BEGINNING)) for place in ends])
        heard = time.monotonic()
        while ends:
            for message in consumer.consume(500, 0.05):
                heard, place, error = time.monotonic(), (message.topic(), message.partition()), message.error()
                if place in ends and not error:
                    yield Arrival(kinds[place[0]], *place, message.offset(), arrival_ms(message), message.value())
                if place in ends and message.offset() + (not error) >= ends[place]:
                    del ends[place]
                    consumer.pause([TopicPartition(*place)])
            if ends and time.monotonic() - heard > _SILENCE_S:
                raise Unavailable(f"cannot read {next(iter(ends))[0]} to its end")
