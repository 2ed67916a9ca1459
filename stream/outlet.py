"""Sends each request's outputs, and tells the ledger when the broker has confirmed them all."""

import logging
import re
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import msgspec

from rankstream.models import codec
from rankstream.models.errors import Unavailable
from rankstream.models.messages import Answer, Problem, Response
from rankstream.stream.kafka import Headers, Kafka, KafkaError, KafkaException, Message

log = logging.getLogger(__name__)

CORRELATION, REPLY_TOPIC, REPLY_PARTITION = "kafka_correlationId", "kafka_replyTopic", "kafka_replyPartition"

_ECHOED = (CORRELATION, "traceparent")
_ANY_PARTITION = -1
_DEAD_LETTER_BYTES = 900_000
_SHORT_BYTES = 256
_RETRY_S = 1.0
_TOO_LARGE = (KafkaError.MSG_SIZE_TOO_LARGE, KafkaError.RECORD_LIST_TOO_LARGE)
_responses = codec.Decoder(Response)


@dataclass(slots=True)
class _Output:
    kind: Literal["response", "short response", "audit", "dead letter"]
    topic: str
    key: bytes | None
    value: bytes | None
    headers: Headers
    partition: int = _ANY_PARTITION


class _Pending:
    """Counts a request's unconfirmed outputs."""

    __slots__ = ("count", "done")

    def __init__(self, count: int, done: Callable[[], None]) -> None:
        self.count = count
        self.done = done


class Outlet:
    """`run` serves the broker's confirmations on a thread of its own, and all retries happen there."""

    def __init__(self, kafka: Kafka) -> None:
        self._kafka = kafka
        self._responses, self._audits, self._dead_letters = map(
            kafka.settings.topic, ("responses", "audits", "dead-letters")
        )
        self._reply_topics = re.compile(re.escape(self._responses).encode() + rb"[A-Za-z0-9._-]*")
        self._producer = kafka.producer(
            **{"error_cb": self._note_error, "message.timeout.ms": 30_000, "topic.metadata.propagation.max.ms": 2_000}
        )
        self._failed: deque[tuple[_Output, _Pending, Any]] = deque()
        self._retries: deque[tuple[float, _Output, _Pending]] = deque()
        self._stopping = threading.Event()
        self._fatal: str | None = None
        self._troubles: dict[str, str] = {}

    @property
    def trouble(self) -> str | None:
        """Why a configured topic is refusing writes, if one is."""
        return next(iter(self._troubles.copy().values()), None)

    def send(self, request: Message, answer: Answer, done: Callable[[], None]) -> None:
        key, headers = request.key(), request.headers()
        given = dict(headers) if headers else {}
        echoed = [(name, given[name]) for name in _ECHOED if name in given] if given else []
        outputs = [_Output("audit", self._audits, key, audit, echoed) for audit in answer.audits]
        if answer.response is not None:
            response = _Output("response", self._responses, key, answer.response, echoed)
            outputs.insert(0, self._addressed(response, given) if given else response)
        if answer.status == "error" and answer.problem:
            outputs.append(self._dead_letter(request, answer.problem))
        pending = _Pending(len(outputs), done)
        for output in outputs:
            self._produce(output, pending)

    def reject(self, message: Message, cause: Problem) -> None:
        """A dead letter for a message that has no offset to hold back."""
        self._produce(self._dead_letter(message, cause), _Pending(1, lambda: None))

    def run(self) -> None:
        while not self._stopping.is_set():
            self._producer.poll(0.1)
            if self._fatal:
                raise Unavailable(f"the Kafka producer has failed: {self._fatal}")
            for _ in range(len(self._failed)):
                self._recover(*self._failed.popleft())
            while self._retries and self._retries[0][0] <= time.monotonic():
                self._produce(*self._retries.popleft()[1:])

    def stop(self) -> None:
        self._stopping.set()

    def _addressed(self, response: _Output, headers: dict[str, bytes]) -> _Output:
        topic, partition = headers.get(REPLY_TOPIC), headers.get(REPLY_PARTITION)
        if topic is not None:
            if not (len(topic) < 250 and self._reply_topics.fullmatch(topic)):
                return response
            response.topic = topic.decode()
        if partition is not None:
            # Spring sends four bytes. People at a terminal type digits.
            number = int(partition[:10]) if partition.isdigit() else int.from_bytes(partition[:5])
            response.partition = min(number, 2**31 - 1)
        return response

    def _dead_letter(self, message: Message, cause: Problem) -> _Output:
        value, key = message.value(), message.key()
        facts = {
            "code": cause.code,
            "message": cause.message,
            "topic": message.topic(),
            "partition": message.partition(),
            "offset": message.offset(),
            "size": len(value or b""),
        }
        headers = [(f"rankstream.{name}", str(fact).encode()) for name, fact in facts.items()]
        value = value and value[:_DEAD_LETTER_BYTES]
        return _Output("dead letter", self._dead_letters, key and key[:_SHORT_BYTES], value, headers)

    def _produce(self, output: _Output, pending: _Pending) -> None:
        try:
            self._producer.produce(
                output.topic,
                output.value,
                output.key,
                output.partition,
                partial(self._delivered, output, pending),
                headers=output.headers,
            )
        except BufferError:
            self._failed.append((output, pending, KafkaError(KafkaError._QUEUE_FULL)))
        except KafkaException as error:
            self._failed.append((output, pending, error.args[0]))

    def _delivered(self, output: _Output, pending: _Pending, error: Any, message: Any) -> None:
        if error is not None:
            self._failed.append((output, pending, error))
            return
        if output.topic in self._troubles:
            del self._troubles[output.topic]
            log.info("%s accepts writes again", output.topic)
        self._settle(pending)

    def _settle(self, pending: _Pending) -> None:
        pending.count -= 1
        if not pending.count:
            pending.done()

    def _recover(self, output: _Output, pending: _Pending, error: Any) -> None:
        """Only a configured topic's failure may hold a partition back, never one request's wishes."""
        code, cause = error.code(), f"cannot write to {output.topic}: {error.str()}"
        passing = code in (KafkaError._QUEUE_FULL, KafkaError._MSG_TIMED_OUT)
        if output.kind == "response" and code in _TOO_LARGE:
            self._produce(self._short(output, Problem("too_large", cause)), pending)
        elif code == KafkaError._UNKNOWN_PARTITION and output.partition != _ANY_PARTITION:
            self._produce(self._short(output, Problem("undeliverable", cause)), pending)
        elif output.kind == "response" and output.topic != self._responses:
            # A timeout may be the whole broker's fault, so the ranking is kept.
            moved = replace(output, topic=self._responses, partition=_ANY_PARTITION)
            self._produce(moved if passing else self._short(output, Problem("undeliverable", cause)), pending)
        elif output.kind == "dead letter" and code in _TOO_LARGE and len(output.value or b"") > _SHORT_BYTES:
            self._produce(replace(output, value=output.value and output.value[: len(output.value) // 2]), pending)
        elif output.kind == "audit" and code in _TOO_LARGE:
            log.error("an audit is lost: %s", cause)
            self._settle(pending)
        else:
            if self._troubles.get(output.topic) != cause:
                log.error("%s; retrying, and holding the offsets back", cause)
            self._troubles[output.topic] = cause
            self._retries.append((time.monotonic() + _RETRY_S, output, pending))

    def _short(self, output: _Output, cause: Problem) -> _Output:
        response = msgspec.structs.replace(_responses.decode(output.value), status="error", ranking=[], error=cause)
        headers = [(name, value) for name, value in output.headers if len(value or b"") <= _SHORT_BYTES]
        same_place = output.topic == self._responses and cause.code == "too_large"
        return _Output(
            "short response",
            self._responses,
            output.key and output.key[:_SHORT_BYTES],
            codec.encode(response, codec.is_json(output.value)),
            headers,
            output.partition if same_place else _ANY_PARTITION,
        )

    def _note_error(self, error: Any) -> None:
        if error.fatal():
            self._fatal = error.str()
