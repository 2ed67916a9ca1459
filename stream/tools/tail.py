"""The reading of a topic for people, with each message as a record that JSON can hold."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from rankstream.models.errors import InvalidMessage
from rankstream.models.wire.audits import join_audit
from rankstream.models.wire.decoder import decode_map
from rankstream.models.wire.json_codec import JSON
from rankstream.models.wire.messages import Audit
from rankstream.stream.kafka.cluster import Kafka, Message, headers_of
from rankstream.stream.kafka.reader import Reader, check_readable
from rankstream.stream.kafka.routing import FACT
from rankstream.stream.settings import HTTP_REQUESTS, HTTP_RESPONSES, TOPICS, Settings

_OPEN_AUDITS = 100


def read_records(settings: Settings, name: str, *, from_beginning: bool, follow: bool) -> Iterator[Any]:
    """A topic's messages as records. `name` may leave out the prefix."""
    kafka = Kafka(settings)
    topic = settings.topic(name) if name in (*TOPICS, HTTP_REQUESTS, HTTP_RESPONSES) else name
    messages = read_topic(kafka, topic, from_beginning, follow)
    if topic == settings.topic("dead-letters"):
        return map(_dead_letter, messages)
    return _joined(map(_record, messages)) if topic == settings.topic("audits") else map(_record, messages)


def read_topic(kafka: Kafka, topic: str, from_beginning: bool, follow: bool) -> Iterator[Message]:
    """A topic's messages. Without `follow`, it stops at what was the end when it started."""
    kafka.require(topic)
    check_readable(kafka, topic)
    with Reader(kafka, topic, bounded=not follow) as reader:
        spans = reader.spans([topic])
        if follow:
            reader.assign({place: span.start if from_beginning else span.stop for place, span in spans.items()})
            while True:
                yield from reader.take(0.2)
        yield from reader.read(spans)


def _record(message: Message) -> Any:
    try:
        record = decode_map(message.value())
        JSON.encode(record)
    except (InvalidMessage, TypeError, RecursionError) as error:
        place = {"partition": message.partition(), "offset": message.offset()}
        return place | {"unreadable": str(error), "value": _text(message.value())}
    return record


def dead_letter_facts(message: Message) -> dict[str, Any]:
    """What a dead letter's headers say, by name."""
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
