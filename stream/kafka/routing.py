"""What is sent for a request, and where: its response, audits and dead letter."""

import math
import re
from bisect import bisect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import msgspec

from rankstream.ranking.formats.decoder import Decoder, read_envelope
from rankstream.ranking.formats.json_codec import JSON
from rankstream.ranking.formats.registry import codec_of
from rankstream.ranking.formats.schemas.catalog import Catalog
from rankstream.ranking.formats.schemas.schema import schema_id
from rankstream.ranking.messages.responses import Answer, Problem, Response
from rankstream.stream.kafka.producers import ANY_PARTITION
from rankstream.stream.kafka.records import Headers, Message, headers_of
from rankstream.stream.kafka.schema_registry import schema_in_headers
from rankstream.stream.settings import EVENTS, Settings

CORRELATION, REPLY_TOPIC, REPLY_PARTITION = "kafka_correlationId", "kafka_replyTopic", "kafka_replyPartition"
ECHOED = (CORRELATION, "traceparent")
FACT = "rankstream."
"""The start of the names of our own headers."""
UNKNOWN_FIELDS = FACT + "unknown-fields"
"""The header in which a response lists the ignored fields of a request that has a correlation id, as JSON."""

_responses = Decoder(Response)
_SHORT_BYTES = 256
_MAX_NAME_BYTES = 4096
_FRAMING_BYTES = 200
"""More than a record and its batch add to the key, the value and the headers."""


@dataclass(slots=True, eq=False)
class Output:
    """One record to send."""

    kind: Literal["response", "short response", "audit", "dead letter", "record", "request"]
    topic: str
    key: bytes | None
    value: bytes | None
    headers: Headers
    partition: int = ANY_PARTITION
    time_ms: int = 0
    """The record's time, where 0 is now."""
    alone: bool = False
    """Whether it must be sent in a batch of its own."""


class OutputRouter:
    """The choice of topic, partition, key and headers for each output."""

    def __init__(self, settings: Settings, max_bytes: int, schemas: Catalog) -> None:
        self._schemas, self._others = schemas, {topic.encode() for topic in settings.other_than_responses}
        self.responses, self._audits, self._dead_letters = map(settings.topic, ("responses", "audits", "dead-letters"))
        self._reply_topics = re.compile(re.escape(self.responses).encode() + rb"[A-Za-z0-9._-]*")
        self._max_bytes, self._events = max_bytes, settings.topic(EVENTS)

    def of(self, request: Message, answer: Answer) -> list[Output]:
        """The outputs of one answer."""
        key, headers = request.key(), headers_of(request)
        given = dict(headers) if headers else {}
        echoed = [(name, given[name]) for name in ECHOED if name in given] if given else []
        outputs = [Output("audit", self._audits, key, audit, echoed) for audit in answer.audits]
        if answer.response is not None:
            response = Output("response", self.responses, key, answer.response, echoed)
            if answer.unknown_fields and CORRELATION in given:
                response.headers = [*echoed, (UNKNOWN_FIELDS, JSON.encode(answer.unknown_fields))]
            outputs.insert(0, self._addressed(response, given) if given else response)
        if answer.served:  # First, so that it is there before any feedback on the response.
            outputs.insert(0, Output("record", self._events, *answer.served, []))
        if answer.status == "error" and answer.problem:
            outputs.append(self.dead_letter(request, answer.problem))
        return outputs

    def _addressed(self, response: Output, headers: dict[str, bytes]) -> Output:
        topic, partition = headers.get(REPLY_TOPIC), headers.get(REPLY_PARTITION)
        if topic is not None:
            if not (len(topic) < 250 and self._reply_topics.fullmatch(topic)) or topic in self._others:
                return response
            response.topic = topic.decode()
        if partition is not None:
            # Spring sends four bytes. People at a terminal type digits.
            number = int(partition[:10]) if partition.isdigit() else int.from_bytes(partition[:5])
            response.partition = min(number, 2**31 - 1)
        return response

    def dead_letter(self, message: Message, cause: Problem) -> Output:
        """A copy of a message for the dead-letter topic, with the cause in its headers."""
        value, key = message.value(), message.key()
        given = dict(headers_of(message))
        facts = {
            "code": cause.code,
            "message": schema_in_headers(given) or cause.message,
            "topic": message.topic(),
            "partition": message.partition(),
            "offset": message.offset(),
            "size": len(value or b""),
        }
        plain = self._schemas.readable(value, "requests") if len(value or b"") > _SHORT_BYTES else None
        if plain and (request_id := read_envelope(plain).id) is not None:
            facts["id"] = JSON.encode(request_id).decode()  # A message that is cut cannot be read.
        headers = [(FACT + name, str(fact).encode()) for name, fact in facts.items()]
        headers += _short([(name, given[name]) for name in (*ECHOED, REPLY_TOPIC, REPLY_PARTITION) if name in given])
        return Output(
            "dead letter",
            self._dead_letters,
            key and key[:_MAX_NAME_BYTES],
            value and value[: self._max_bytes],
            headers,
        )

    def short(self, response: Output, cause: Problem) -> Output:
        """An error response, in place of one that can never be delivered."""
        whole, encode = self._decoded(response)
        record = msgspec.structs.replace(whole, status="error", ranking=[], error=cause, cut=0)
        same_place = response.topic == self.responses and cause.code == "too_large"
        return Output(
            "short response",
            self.responses,
            response.key and response.key[:_MAX_NAME_BYTES],
            encode(record),
            _short(response.headers),
            response.partition if same_place else ANY_PARTITION,
        )

    def cut_to_fit(self, response: Output, max_bytes: int) -> Output | None:
        """A response that Kafka has refused as too large, with as many of its first entries as fit, if any does."""
        (whole, encode), size = self._decoded(response), len(response.value or b"")
        headers = sum(len(name) + len(value or b"") for name, value in response.headers)
        room = max_bytes - _FRAMING_BYTES - len(response.key or b"") - headers
        if room >= size:  # The true limit is one that we may not read.
            room = size * 3 // 4

        def with_first(count: int) -> bytes:
            cut = whole.cut + len(whole.ranking) - count
            return encode(msgspec.structs.replace(whole, ranking=whole.ranking[:count], cut=cut))

        count = bisect(range(1, len(whole.ranking)), room, key=lambda count: len(with_first(count)))
        return replace(response, value=with_first(count)) if count else None

    def _decoded(self, response: Output) -> tuple[Response, Callable[[Response], bytes]]:
        """A response, and the function that writes another in its format."""
        schema = self._schemas.get(schema_id(response.value))
        # It is our own, and may be over the limit on what others send.
        value = self._schemas.plain(response.value, "responses", max_bytes=math.inf) or b""
        whole, encode = _responses.convert(codec_of(value).load(value).read(dict)), codec_of(value).encode
        return whole, (lambda record: schema.framed(encode(record))) if schema else encode


def _short(headers: Headers) -> Headers:
    return [(name, value) for name, value in headers if len(value or b"") <= _SHORT_BYTES]
