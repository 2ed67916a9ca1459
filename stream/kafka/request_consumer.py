"""The consumer thread: reads whatever requests are waiting each time a process is free."""

import logging
import math
import threading
import time
from bisect import bisect
from collections.abc import Callable
from contextlib import suppress
from itertools import accumulate
from typing import Any

from rankstream.stream.kafka.cluster import Kafka, KafkaException, TopicPartition
from rankstream.stream.kafka.groups import ANSWERED
from rankstream.stream.kafka.offsets import InFlight, OffsetLedger
from rankstream.stream.kafka.reader import Reader
from rankstream.stream.kafka.records import Message
from rankstream.stream.telemetry.logs import facts

log = logging.getLogger(__name__)

Delivery = tuple[Message, InFlight]

BATCH_SIZE = 32
BATCH_BYTES = 2**20
MAX_UNCONFIRMED, MAX_UNCONFIRMED_BYTES = 2_000, 128 * 2**20
"""The number and the size of unconfirmed outputs past which no more requests are read."""
_POLL_S = 0.2
_REVOKE_WAIT_S = 5.0
_MARKERS_S = 0.5
_ASIDE_S = 4.0
_PAUSE_AFTER_S = 2.0
"""Blocking is enough for a short wait, and costs less: the first fetch after a pause can take a second."""


class RequestConsumer:
    """The consumer of the requests topic. It submits a batch whenever one of `slots` processes is free."""

    def __init__(
        self, kafka: Kafka, group: str, ledger: OffsetLedger, slots: int, submit: Callable[[list[Delivery]], None]
    ) -> None:
        self._topic = kafka.settings.topic("requests")
        # librdkafka commits in the background, but only the offsets that the ledger releases.
        commits: dict[str, Any] = {
            "enable.auto.commit": True,
            "enable.auto.offset.store": False,
            "auto.commit.interval.ms": 1_000,
        }
        self._reader = Reader(kafka, self._topic, group=group, **commits)
        self._ledger = ledger
        self._submit = submit
        self._free = threading.Semaphore(slots)
        self._stopping = threading.Event()
        self._gathered: list[Message] = []
        self._paused: set[int] = set()
        self._markers_due = 0.0
        self._steps_aside = False
        self.partitions: set[int] = set()
        self.joined = self.has_joined = False

    def run(self) -> None:
        """Read until `stop` is called. It may block for room, since librdkafka's own thread sends the heartbeats."""
        self._subscribe()
        had_room = time.monotonic()
        while not self._stopping.is_set():
            if self._steps_aside:
                self._leave_for_a_moment()
            self._pass_markers()
            self._store()
            if self._ledger.unconfirmed > MAX_UNCONFIRMED or self._ledger.unconfirmed_bytes > MAX_UNCONFIRMED_BYTES:
                time.sleep(0.005)
            elif self._free.acquire(timeout=_POLL_S):
                self._resume()
                batch = self._gather()
                if batch:
                    self._submit(batch)
                else:
                    self._free.release()
                had_room = time.monotonic()
                continue
            if time.monotonic() - had_room > _PAUSE_AFTER_S:
                self._stand_by()

    def step_aside(self) -> None:
        """Leave the group and join it again, so that its partitions go to workers that have none."""
        self._steps_aside = True

    def _subscribe(self) -> None:
        self._reader.subscribe(self._topic, self._assigned, self._revoked, self._lost)

    def _leave_for_a_moment(self) -> None:
        self._resume()
        self._reader.consumer.unsubscribe()
        back_s = math.inf
        while time.monotonic() < back_s and not self._stopping.is_set():
            self._poll(_POLL_S)
            back_s = back_s if self.partitions else min(back_s, time.monotonic() + _ASIDE_S)
        self._steps_aside = False
        self._subscribe()

    def batch_done(self) -> None:
        """Free the process that a batch had."""
        self._free.release()

    def stop(self) -> None:
        """Make `run` return."""
        self._stopping.set()

    def close(self) -> None:
        """Commit what is safe and leave the group. Call it once `run` has returned."""
        self._store()
        self._ledger.forget(self.partitions)
        self._reader.close()

    def _stand_by(self) -> None:
        """Poll with no intake: the group's rebalances wait for every member's poll."""
        fresh = self.partitions - self._paused
        if fresh:
            self._paused |= fresh
            self._reader.consumer.pause([TopicPartition(self._topic, partition) for partition in fresh])
        self._poll(0.01)

    def _resume(self) -> None:
        if self._paused:
            self._reader.consumer.resume([TopicPartition(self._topic, partition) for partition in self._paused])
            self._paused = set()

    def _poll(self, timeout_s: float) -> None:
        messages = self._reader.take(timeout_s, max(1, BATCH_SIZE - len(self._gathered)))
        self._gathered += messages  # A rebalance during the call may have replaced the list.

    def _gather(self) -> list[Delivery]:
        if len(self._gathered) < BATCH_SIZE:
            self._poll(0 if self._gathered else _POLL_S)
        count = 1 + bisect(list(accumulate(len(message.value() or b"") for message in self._gathered)), BATCH_BYTES)
        messages, self._gathered = self._gathered[:count], self._gathered[count:]
        return [
            (message, self._ledger.open(message.partition(), message.offset()))
            for message in messages
            if message.partition() in self.partitions
        ]

    def _pass_markers(self) -> None:
        """A transaction's marker and its aborted records take offsets that no request has, and need no answer."""
        if not self._gathered and time.monotonic() > self._markers_due:
            self._markers_due = time.monotonic() + _MARKERS_S
            for entry in self._reader.consumer.position(
                [TopicPartition(self._topic, number) for number in self.partitions]
            ):
                self._ledger.skip_to(entry.partition, entry.offset)

    def _store(self) -> None:
        for partition, offset in self._ledger.take_safe().items():
            # It fails for a partition that was just lost, whose requests are then answered again.
            with suppress(KafkaException):
                self._reader.consumer.store_offsets(offsets=[TopicPartition(self._topic, partition, offset, ANSWERED)])

    def _assigned(self, consumer: Any, partitions: list[Any]) -> None:
        self.partitions = self.partitions | {entry.partition for entry in partitions}
        if partitions or not self.joined:
            assigned = sorted(self.partitions)
            log.info("reading partitions %s of %s", assigned, self._topic, extra=facts("assigned", partitions=assigned))
        self.joined = self.has_joined = True

    def _revoked(self, consumer: Any, partitions: list[Any]) -> None:
        # Finishing what is in flight spares the next owner from answering it again.
        self._ledger.wait([entry.partition for entry in partitions], _REVOKE_WAIT_S)
        self._store()
        self._give_up(partitions)

    def _lost(self, consumer: Any, partitions: list[Any]) -> None:
        self.joined = False
        self._give_up(partitions)

    def _give_up(self, partitions: list[Any]) -> None:
        gone = {entry.partition for entry in partitions}
        self.partitions = self.partitions - gone
        self._gathered = [message for message in self._gathered if message.partition() not in gone]
        self._ledger.forget(gone)
