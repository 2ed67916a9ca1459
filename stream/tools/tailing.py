"""Reads a topic for people: each message as a record that JSON can hold."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from rankstream.features.errors import RankstreamError
from rankstream.models.errors import InvalidMessage
from rankstream.models.wire import codec
from rankstream.models.wire.audits import join_audit
from rankstream.models.wire.messages import Audit
from rankstream.stream.kafka import OFFSET_BEGINNING, Kafka, Message, TopicPartition, headers_of
from rankstream.stream.outputs import FACT
from rankstream.stream.settings import HTTP_REQUESTS, HTTP_RESPONSES, TOPICS, Settings

_OPEN_AUDITS = 100


def tail(settings: Settings, name: str, *, from_beginning: bool, follow: bool) -> Iterator[Any]:
    """`name` may leave out the prefix. Without `follow`, it stops at what was the end when it started."""
    kafka = Kafka(settings)
    topic = settings.topic(name) if name in (*TOPICS, HTTP_REQUESTS, HTTP_RESPONSES) else name
    partitions = kafka.partitions(topic)
    if not partitions:
        raise RankstreamError(f"there is no topic {topic}; a worker creates {', '.join(TOPICS)}")
    messages = read_topic(kafka, topic, partitions, from_beginning, follow)
    if topic == settings.topic("dead-letters"):
        return map(_dead_letter, messages)
    return _joined(map(_record, messages)) if topic == settings.topic("audits") else map(_record, messages)


def read_topic(
    kafka: Kafka, topic: str, partitions: list[int], from_beginning: bool, follow: bool
) -> Iterator[Message]:
    consumer = kafka.consumer(**{"enable.partition.eof": True})
    try:
        ends = {partition: kafka.offsets(consumer, topic, partition)[1] for partition in partitions}
        consumer.assign([TopicPartition(topic, p, OFFSET_BEGINNING if from_beginning else ends[p]) for p in ends])
        unread = {partition for partition, end in ends.items() if end and from_beginning}
        while follow or unread:
            message = consumer.poll(0.2)
            if message is not None:
                if message.offset() + (not message.error()) >= ends.get(message.partition(), 0):
                    unread.discard(message.partition())
                if not message.error():
                    yield message
    finally:
        consumer.close()


def _record(message: Message) -> Any:
    try:
        record = codec.decode_map(message.value())
        codec.encode(record, as_json=True)
    except (InvalidMessage, TypeError, RecursionError) as error:
        place = {"partition": message.partition(), "offset": message.offset()}
        return place | {"unreadable": str(error), "value": _text(message.value())}
    return record


def dead_letter_facts(message: Message) -> dict[str, Any]:
    facts: dict[str, Any] = {name.removeprefix(FACT): _text(value) for name, value in headers_of(message)}
    numbers = {
        name: int(facts[name])
        for name in ("partition", "offset", "size")
        if re.fullmatch(r"[0-9]{1,20}", str(facts.get(name)))
    }
    return facts | numbers


def _dead_letter(message: Message) -> dict[str, Any]:
    return dead_letter_facts(message) | {"key": _text(message.key()), "value": _text(message.value())}


def _text(value: bytes | None) -> str | None:
    return None if value is None else value.decode(errors="backslashreplace")


def _joined(records: Iterator[Any]) -> Iterator[Any]:
    """Split audits come out whole. Parts whose siblings never arrive come out as they are."""
    waiting: dict[str, dict[int | None, Audit]] = {}
    for record in records:
        try:
            part = msgspec.convert(record, Audit) if record.get("parts") else None
        except msgspec.ValidationError:
            part = None
        if part is None:
            yield record
            continue
        parts = waiting.setdefault(part.attempt, {})
        parts[part.part] = part
        if len(parts) == part.parts:
            yield join_audit(list(waiting.pop(part.attempt).values()))
        elif len(waiting) > _OPEN_AUDITS:
            yield from waiting.pop(next(iter(waiting))).values()
    for parts in waiting.values():
        yield from parts.values()
