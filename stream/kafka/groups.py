"""The starting offsets of the workers' consumer group, which are after whatever any group of workers has answered."""

from collections.abc import Set

from rankstream.features.errors import RankstreamError, Unavailable
from rankstream.stream.kafka.cluster import Kafka, KafkaError, KafkaException, TopicPartition
from rankstream.stream.kafka.reader import PartitionId, Reader
from rankstream.stream.settings import HTTP_RESPONSES

ANSWERED = "answered by rankstream"
"""The metadata of a worker's commits. It tells them from an archiver's, and from offsets that an operator has set."""
_EARLIEST, _LATEST = ("earliest", "smallest", "beginning"), ("latest", "largest", "end")


def position_group(kafka: Kafka, group: str, known_groups: Set[str]) -> None:
    """Commit the offsets at which `group` must start, unless it is running. `known_groups` are those of workers.

    Raises if requests have been answered, and no offset says how far.
    """
    if kafka.is_embedded or kafka.has_members(group):
        return
    topic, known_groups = kafka.settings.topic("requests"), {kafka.settings.default_group, *known_groups}
    committed = kafka.committed(topic, {group, *known_groups})
    current = {entry.partition: entry for entry in committed.pop(group, ())}
    answered: dict[int, int] = {}
    for name, entries in committed.items():
        for entry in entries:
            if name in known_groups or entry.metadata == ANSWERED:
                answered[entry.partition] = max(entry.offset, answered.get(entry.partition, 0))
    with Reader(kafka, topic, group=group) as reader:
        if current:
            starts = {
                number: offset
                for number, offset in (() if _told(kafka) in _EARLIEST else answered.items())
                if number not in current or (current[number].metadata == ANSWERED and current[number].offset < offset)
            }
        else:
            starts = _first_offsets(kafka, reader, group, answered)
        try:
            if starts:
                offsets = [TopicPartition(topic, number, offset, ANSWERED) for number, offset in starts.items()]
                reader.consumer.commit(offsets=offsets, asynchronous=False)
        except KafkaException as error:
            # A group that has members takes no commit from outside, and the first of them has done the same.
            if error.args[0].code() not in (KafkaError.UNKNOWN_MEMBER_ID, KafkaError.REBALANCE_IN_PROGRESS):
                raise Unavailable(f"cannot read {topic} in the group {group}: {error.args[0].str()}") from None


def _first_offsets(kafka: Kafka, reader: Reader, group: str, answered: dict[int, int]) -> dict[int, int]:
    """Of a group that has none. Committing even zeros marks it as one that has started."""
    topic, told = kafka.settings.topic("requests"), _told(kafka)
    if told in _LATEST and not answered:
        return {place.partition: span.stop for place, span in reader.spans([topic]).items()}
    zeros = dict.fromkeys(kafka.partitions(topic), 0)
    if told in _EARLIEST:
        return zeros
    # A worker commits before it answers, so one that started a moment ago has offsets by now.
    if not answered and _has_responses(kafka, reader) and not kafka.committed(topic, [group]).get(group):
        raise RankstreamError(
            f"the group {group} has no offsets, and some requests on {topic} have been answered; say where to start "
            "with --kafka auto.offset.reset=latest, or with earliest to answer them all again"
        )
    return zeros | answered


def _told(kafka: Kafka) -> str:
    return str(kafka.settings.kafka.get("auto.offset.reset", "")).lower()


def _has_responses(kafka: Kafka, reader: Reader) -> bool:
    for topic, kind in kafka.kinds().items():
        if kind == "responses" and topic != kafka.settings.topic(HTTP_RESPONSES):
            for number in kafka.available_partitions(topic):
                if reader.span(PartitionId(topic, number)).stop:
                    return True
    return False
