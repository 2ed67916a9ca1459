"""The consumer of feedback, which keeps the live counters and stores its offsets only once Redis has the events."""

import asyncio
import hashlib
import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

from rankstream.features.graph.counters import CounterTable
from rankstream.models.errors import InvalidMessage, Unavailable
from rankstream.models.stores.counters import GRACE_MS, RedisCounters
from rankstream.models.wire.feedback import read_feedback
from rankstream.models.wire.messages import Problem
from rankstream.models.wire.problems import problem
from rankstream.stream.agents import Agents
from rankstream.stream.kafka.cluster import Kafka, KafkaException, Message, TopicPartition, arrival_ms
from rankstream.stream.kafka.reader import Reader
from rankstream.stream.telemetry.logs import Throttle

log = logging.getLogger(__name__)

_BATCH_SIZE = 200
_POLL_S, _RETRY_S, _CHECK_S = 0.2, 0.5, 1.0

Reject = Callable[[Message, Problem, Callable[[], None]], None]
"""A function that sends a dead letter, and calls back when the broker has it."""


class FeedbackConsumer:
    """The thread and the agent that count feedback.

    The consumer group is named for the counters and for this Redis. So after a change to either, or a flush, a new
    group counts again whatever the topic still holds. An event that is counted twice counts once.
    """

    def __init__(
        self,
        kafka: Kafka,
        tables: Sequence[CounterTable],
        counters: RedisCounters,
        agents: Agents,
        reject: Reject,
        on_delay: Callable[[float], None],
    ) -> None:
        self._kafka, self._tables, self._counters = kafka, tables, counters
        self._reject, self._on_delay = reject, on_delay
        self._topic = kafka.settings.topic("feedback")
        self._submit = agents.agent("count", self._count)
        self._stopping = threading.Event()
        self._warnings = Throttle(log)

    def run(self) -> None:
        """Count events until `stop` is called."""
        definitions = hashlib.sha256(" ".join(sorted(table.id for table in self._tables)).encode()).hexdigest()[:8]
        while not self._stopping.is_set():
            if epoch := self._epoch(None):
                self._follow(f"{self._kafka.settings.prefix}.counters.{definitions}.{epoch}", epoch)
            else:
                self._stopping.wait(_RETRY_S)

    def stop(self) -> None:
        """Make `run` return."""
        self._stopping.set()

    def _epoch(self, otherwise: str | None) -> str | None:
        try:
            return self._counters.epoch()
        except Unavailable as error:
            self._warnings.warning("counting_failed", str(error))
            return otherwise

    def _follow(self, group: str, epoch: str) -> None:
        commits: dict[str, Any] = {"enable.auto.commit": True, "enable.auto.offset.store": False}
        with Reader(self._kafka, self._topic, group=group, **commits) as reader:
            (consumer := reader.consumer).subscribe([self._topic])
            checked = time.monotonic()
            while not self._stopping.is_set():
                if time.monotonic() - checked > _CHECK_S:
                    if self._epoch(epoch) != epoch:
                        return
                    checked = time.monotonic()
                if (batch := reader.take(_POLL_S, _BATCH_SIZE)) and self._counted(batch):
                    ends = {message.partition(): message.offset() + 1 for message in batch}
                    with suppress(KafkaException):  # A partition that was lost meanwhile is read again.
                        consumer.store_offsets(offsets=[TopicPartition(self._topic, *end) for end in ends.items()])

    def _counted(self, batch: list[Message]) -> bool:
        done: Future[None] = Future()
        self._submit((batch, done))
        while not (done.done() or self._stopping.is_set()):
            with suppress(TimeoutError):
                done.result(_POLL_S)
        return done.done()

    async def _count(self, work: tuple[list[Message], Future[None]]) -> None:
        (batch, done), events, letters = work, [], list[Future[None]]()
        now_ms = time.time() * 1000
        horizon_ms = now_ms - max(table.window_ms for table in self._tables) - GRACE_MS
        for message in (message for message in batch if (arrival_ms(message) or now_ms) > horizon_ms):
            try:
                events.append(read_feedback(message.value(), arrival_ms(message)))
            except InvalidMessage as error:
                self._warnings.warning("invalid_feedback", f"{self._topic} offset {message.offset()}: {error}")
                letters.append(letter := Future[None]())
                letter.set_running_or_notify_cancel()
                self._reject(message, problem("invalid_feedback", error), partial(letter.set_result, None))
        while True:
            try:
                await asyncio.to_thread(self._counters.add, self._tables, events)
                break
            except Unavailable as error:
                self._warnings.warning("counting_failed", f"{error}; retrying, and holding the offsets back")
                await asyncio.sleep(_RETRY_S)
        await asyncio.gather(*map(asyncio.wrap_future, letters))
        self._on_delay(max(0, time.time() - (arrival_ms(batch[0]) or now_ms) / 1000))
        done.set_result(None)
