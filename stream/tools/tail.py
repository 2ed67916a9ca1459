"""The reading of a topic for people, with each message as a record that JSON can hold."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec

from rankstream.features.errors import RankstreamError
from rankstream.ranking.formats.audits import join_audit
from rankstream.ranking.formats.decoder import decode_map
from rankstream.ranking.formats.json_codec import JSON
from rankstream.ranking.formats.schemas.schema import schema_id
from rankstream.ranking.messages.arrivals import TABLES
from rankstream.ranking.messages.errors import InvalidMessage
from rankstream.ranking.messages.responses import Audit
from rankstream.stream.kafka.cluster import Kafka
from rankstream.stream.kafka.reader import Reader, check_readable
from rankstream.stream.kafka.records import Message, headers_of
from rankstream.stream.kafka.routing import FACT
from rankstream.stream.settings import ROLES, Settings

_OPEN_AUDITS = 100


def read_records(settings: Settings, name: str, *, from_beginning: bool, follow: bool) -> Iterator[Any]:
    """A topic's messages as records. `name` may leave out the prefix."""
    kafka = Kafka(settings)
    topic = settings.topic(name) if name in (*ROLES, *settings.topics) or name.startswith(TABLES) else name
    role = next((role for role in ROLES if settings.topic(role) == topic), "")
    messages = read_topic(kafka, topic, from_beginning, follow)
    if role == "dead-letters":
        return (_dead_letter(kafka, message) for message in messages)
    records = (_record(kafka, message, role) for message in messages)
    return _joined(records) if role == "audits" else records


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


def _record(kafka: Kafka, message: Message, role: str) -> Any:
    try:
        record = decode_map(kafka.schemas.plain(message.value(), role))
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


def _dead_letter(kafka: Kafka, message: Message) -> dict[str, Any]:
    key, value = message.key(), message.value()
    with suppress(RankstreamError, TypeError, RecursionError):  # A letter is shown even while the registry is away.
        key = kafka.schemas.plain_key(key)
        if schema_id(value) is not None:
            value = JSON.encode(decode_map(kafka.schemas.plain(value, "")))
    return dead_letter_facts(message) | {"key": _text(key), "value": _text(value)}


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
