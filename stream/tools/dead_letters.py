"""The listing of dead letters, and the resending of their requests."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from rankstream.features.errors import Unavailable
from rankstream.ranking.formats.decoder import read_envelope
from rankstream.ranking.formats.msgpack_codec import MSGPACK
from rankstream.ranking.messages.requests import Id
from rankstream.stream.kafka.cluster import TIMEOUT_S, Kafka, KafkaException
from rankstream.stream.kafka.records import Message, headers_of
from rankstream.stream.kafka.routing import FACT
from rankstream.stream.tools.tail import dead_letter_facts, read_topic


class Letter(msgspec.Struct, frozen=True):
    """The description of one dead letter."""

    letter: str
    """The letter's own place, as PARTITION:OFFSET."""
    timestamp: int
    code: str | None
    message: str | None
    id: Id | None
    unsendable: str | None
    """The reason that it cannot be sent again, if there is one."""


def read_letters(kafka: Kafka) -> Iterator[tuple[Letter, Message]]:
    """Each dead letter, with its message."""
    requests, topic = kafka.settings.topic("requests"), kafka.settings.topic("dead-letters")
    is_registry_up = True
    for message in read_topic(kafka, topic, from_beginning=True, follow=False):
        facts, value = dead_letter_facts(message), message.value()
        unsendable = None
        if facts.get("topic") != requests:
            unsendable = "it is not a request"
        elif facts.get("size") != len(value or b""):
            unsendable = "it was cut to fit"
        place = f"{message.partition()}:{message.offset()}"
        if "id" not in facts and is_registry_up:
            try:
                value = kafka.schemas.readable(value, "requests")
            except Unavailable:
                is_registry_up = False  # The letters of its outage are listed all the same, with no id.
        request_id = read_envelope(value if "id" not in facts else f'{{"id": {facts["id"]}}}'.encode()).id
        yield (
            Letter(place, message.timestamp()[1], facts.get("code"), facts.get("message"), request_id, unsendable),
            message,
        )


def resend(kafka: Kafka, letters: Iterable[Message]) -> int:
    """Send each distinct request again, with its key and reply headers, and return how many there were."""
    topic, errors = kafka.settings.topic("requests"), list[Any]()
    producer = kafka.producer(**{"message.timeout.ms": 3 * TIMEOUT_S * 1000})
    seen = set()

    def delivered(error: Any, message: Message) -> None:
        if error:
            errors.append(error)

    for letter in letters:
        headers = [(name, value) for name, value in headers_of(letter) if not name.startswith(FACT)]
        identity = hashlib.sha256(MSGPACK.encode([letter.key(), letter.value(), headers])).digest()
        if identity not in seen and not errors:
            seen.add(identity)
            try:
                producer.produce(topic, letter.value(), letter.key(), on_delivery=delivered, headers=headers)
            except KafkaException as error:
                errors.append(error.args[0])
            if len(producer) >= 500:
                producer.flush()
    producer.flush()
    if errors:
        raise Unavailable(f"cannot write to {topic}: {errors[0].str()}; some letters may have been sent")
    return len(seen)
