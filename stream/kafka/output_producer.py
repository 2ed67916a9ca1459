"""The producer of each request's outputs, which tells the ledger when the broker has confirmed them all."""

import logging
import threading
import time
import zlib
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from rankstream.ranking.messages.responses import Answer, Problem
from rankstream.stream.kafka.cluster import Kafka, KafkaError, KafkaException
from rankstream.stream.kafka.producers import ANY_PARTITION, Producer
from rankstream.stream.kafka.records import Message
from rankstream.stream.kafka.routing import Output, OutputRouter
from rankstream.stream.settings import EVENTS, Compression
from rankstream.stream.telemetry.logs import Throttle, facts

log = logging.getLogger(__name__)

_RETRY_S = 1.0
_AUDIT_LINGER_MS = 20
"""Nobody waits for an audit, and fewer writes leave the broker more time for responses."""
_SMALLEST_CUT = 256
_TOO_LARGE = (KafkaError.MSG_SIZE_TOO_LARGE, KafkaError.RECORD_LIST_TOO_LARGE)
_OUTAGES = (
    KafkaError._QUEUE_FULL,
    KafkaError._MSG_TIMED_OUT,
    KafkaError.NOT_ENOUGH_REPLICAS,
    KafkaError.NOT_ENOUGH_REPLICAS_AFTER_APPEND,
    KafkaError.LEADER_NOT_AVAILABLE,
    KafkaError.NOT_LEADER_FOR_PARTITION,
    KafkaError.KAFKA_STORAGE_ERROR,
    KafkaError._PURGE_QUEUE,
    KafkaError._PURGE_INFLIGHT,
    KafkaError._FATAL,
)


class Answered(NamedTuple):
    """A request with its answer."""

    request: Message
    answer: Answer
    done: Callable[[], None] = lambda: None
    """The function that is called once the broker has confirmed all its outputs."""


class _Trouble(NamedTuple):
    cause: str
    is_outage: bool


class _Pending:
    """Counts a request's unconfirmed outputs."""

    __slots__ = ("audit_lost", "count", "done", "on_loss", "request", "timed")

    def __init__(self, request: Message | None, count: int, done: Callable[[], None], timed: bool = False) -> None:
        self.timed = timed
        self.request = request
        self.count = count
        self.done = done
        self.audit_lost = False
        self.on_loss: Callable[[], object] | None = None


class OutputProducer:
    """The sender of responses, audits and dead letters. It retries until the broker has them."""

    def __init__(
        self, kafka: Kafka, max_bytes: int, on_latency: Callable[[float], None], compression: Compression | None = None
    ) -> None:
        self._on_latency, self._urgent = on_latency, set(map(kafka.settings.topic, ("feedback", EVENTS)))
        self._kafka = kafka
        self._router = OutputRouter(kafka.settings, max_bytes, kafka.schemas.catalog)
        common = {"message.timeout.ms": 30_000, "topic.metadata.propagation.max.ms": 2_000}
        self._producer = Producer(kafka, **common, **{"batch.size": max_bytes})
        # Only audits are compressed: they are large, and several popular clients lack LZ4 unless it is added.
        fixed = {"batch.size": max_bytes} | ({"compression.type": compression} if compression else {})
        self._audit_producer = Producer(
            kafka, {"compression.type": "lz4", "linger.ms": _AUDIT_LINGER_MS}, **common, **fixed
        )
        self._new_solo_producer = partial(Producer, kafka, None, **common, **{"batch.num.messages": 1})
        self._solo_producer: Producer | None = None
        self._failed: deque[tuple[Output, _Pending, Any]] = deque()
        self._retries: deque[tuple[float, Output, _Pending]] = deque()
        self._stopping = threading.Event()
        self._troubles: dict[Output, _Trouble] = {}
        self._available: Mapping[str, Sequence[int]] = {}
        self._warnings = Throttle(log)

    @property
    def trouble(self) -> str | None:
        """The reason that an output that is still waiting has failed, if one has."""
        return self.refusal or next((trouble.cause for trouble in self._troubles.copy().values()), None)

    @property
    def refusal(self) -> str | None:
        """The same, where a topic refuses it and no broker is away."""
        return next((trouble.cause for trouble in self._troubles.copy().values() if not trouble.is_outage), None)

    def find_leaders(self, topics: Sequence[str]) -> None:
        """Look up which partitions have a running broker, so that outputs that may go anywhere avoid the others."""
        layouts = {topic: self._kafka.layout(topic) for topic in topics}
        available = {
            topic: [n for n, partition in layout.items() if partition.has_leader] for topic, layout in layouts.items()
        }
        self._available = {
            topic: numbers for topic, numbers in available.items() if 0 < len(numbers) < len(layouts[topic])
        }

    def send(self, answered: Sequence[Answered], timed: bool = False) -> None:
        """Send some answers. The last one's wait for the broker goes to `on_latency`, if they are `timed`.

        The responses are queued without a break and before the audits, so that they leave early and in few writes.
        """
        queue = []
        for request, answer, done in answered:
            outputs = self._router.of(request, answer)
            pending = _Pending(request, len(outputs), done, timed and request is answered[-1].request)
            queue += [(output, pending) for output in outputs]
        for output, pending in sorted(queue, key=lambda entry: entry[0].kind == "audit"):
            self._produce(output, pending)

    def reject(self, message: Message, cause: Problem, done: Callable[[], None] = lambda: None) -> None:
        """Send a dead letter for a message that is no request."""
        self._produce(self._router.dead_letter(message, cause), _Pending(message, 1, done))

    def record(self, outputs: Sequence[Output], done: Callable[[], None], on_loss: Callable[[], object]) -> None:
        """Send outputs that no message from Kafka led to. `on_loss` is called once if any is too large."""
        pending = _Pending(None, len(outputs), done)
        pending.on_loss = on_loss
        for output in outputs:
            self._produce(output, pending)

    def run(self) -> None:
        """Serve the broker's confirmations until `stop` is called. All retries happen on this thread."""
        while not self._stopping.is_set():
            self._producer.poll(0.1)
            self._audit_producer.poll(0)
            if self._solo_producer is not None:
                self._solo_producer.poll(0)
            for _ in range(len(self._failed)):
                self._recover(*self._failed.popleft())
            while self._retries and self._retries[0][0] <= time.monotonic():
                self._produce(*self._retries.popleft()[1:])

    def stop(self) -> None:
        """Make `run` return."""
        self._stopping.set()

    def _producer_of(self, output: Output) -> Producer:
        if output.alone:
            self._solo_producer = self._solo_producer or self._new_solo_producer()
            return self._solo_producer
        can_wait = output.kind in ("audit", "record") and output.topic not in self._urgent
        return self._audit_producer if can_wait else self._producer

    def _produce(self, output: Output, pending: _Pending) -> None:
        partition = output.partition
        if partition == ANY_PARTITION and (available := self._available.get(output.topic)):
            partition = available[zlib.crc32(output.key or output.value or b"") % len(available)]
        try:
            self._producer_of(output).produce(
                output.topic,
                output.value,
                output.key,
                partition,
                partial(self._delivered, output, pending),
                timestamp=output.time_ms,
                headers=output.headers,
            )
        except BufferError:
            self._failed.append((output, pending, KafkaError(KafkaError._QUEUE_FULL)))
        except KafkaException as error:
            self._failed.append((output, pending, error.args[0]))

    def _delivered(self, output: Output, pending: _Pending, error: Any, message: Any) -> None:
        if error is not None:
            self._failed.append((output, pending, error))
            return
        if self._troubles.pop(output, None) and not self._troubles:
            log.info("%s accepts writes again", output.topic, extra=facts("writable", topic=output.topic))
        if output.kind == "response" and pending.timed:
            self._on_latency(message.latency())
        self._settle(pending)

    def _settle(self, pending: _Pending) -> None:
        pending.count -= 1
        if not pending.count:
            pending.done()

    def _recover(self, output: Output, pending: _Pending, error: Any) -> None:
        """Only a configured topic's failure may hold a partition back, never one request's wishes."""
        code, cause = error.code(), f"cannot write to {output.topic}: {error.str()}"
        is_outage = code in _OUTAGES
        if code == KafkaError._MSG_TIMED_OUT:
            self._producer_of(output).note_timeout()
        default = self._router.responses
        if code in _TOO_LARGE and not output.alone:
            # The broker's limit is on a whole batch, and librdkafka does not split one.
            self._produce(replace(output, alone=True), pending)
        elif output.kind == "response" and code in _TOO_LARGE:
            shorter = self._router.cut_to_fit(output, self._kafka.max_message_bytes([output.topic]))
            self._produce(shorter or self._router.short(output, Problem("too_large", cause)), pending)
        elif code == KafkaError._UNKNOWN_PARTITION and output.partition != ANY_PARTITION:
            self._produce(self._router.short(output, Problem("undeliverable", cause)), pending)
        elif output.kind == "response" and output.topic != default:
            # A timeout may be the whole broker's fault, so the ranking is kept.
            moved = replace(output, topic=default, partition=ANY_PARTITION)
            self._produce(moved if is_outage else self._router.short(output, Problem("undeliverable", cause)), pending)
        elif is_outage and output.partition not in (
            ANY_PARTITION,
            *self._available.get(output.topic, [output.partition]),
        ):
            self._produce(replace(output, partition=ANY_PARTITION), pending)
        elif output.kind == "dead letter" and code in _TOO_LARGE and len(output.value or b"") > _SMALLEST_CUT:
            self._produce(replace(output, value=output.value and output.value[: len(output.value) // 2]), pending)
        elif output.kind == "record" and code in _TOO_LARGE:
            self._warnings.warning("record_too_large", f"{cause}; it goes unrecorded")
            on_loss = pending.on_loss
            if on_loss:
                pending.on_loss = None
                on_loss()
            self._settle(pending)
        elif output.kind == "audit" and code in _TOO_LARGE and pending.request:
            self._warnings.warning("audit_too_large", f"{cause}; its request becomes a dead letter")
            if pending.audit_lost:
                self._settle(pending)
            else:
                pending.audit_lost = True
                self._produce(self._router.dead_letter(pending.request, Problem("audit_too_large", cause)), pending)
        else:
            self._warnings.warning("write_failed", f"{cause}; retrying, and holding the offsets back")
            self._troubles[output] = _Trouble(cause, is_outage)
            self._retries.append((time.monotonic() + _RETRY_S, output, pending))
            return
        self._troubles.pop(output, None)
