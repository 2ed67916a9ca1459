"""The ledger of the offsets that are safe to commit.

An offset is safe only when the broker has confirmed that request's outputs, and those of every
request before it on its partition. Confirmations arrive in any order, on other threads.
"""

import threading
from collections import deque
from collections.abc import Iterable


class InFlight:
    """One request, from when it is read until all its outputs are confirmed."""

    __slots__ = ("done", "is_answered", "offset", "output_bytes", "partition")

    def __init__(self, partition: int, offset: int) -> None:
        self.partition = partition
        self.offset = offset
        self.done = self.is_answered = False
        self.output_bytes = 0


class OffsetLedger:
    """The requests that are in flight on each partition. It is thread-safe."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._open: dict[int, deque[InFlight]] = {}
        self._safe: dict[int, int] = {}
        self._next: dict[int, int] = {}
        self.unconfirmed = 0
        self.unconfirmed_bytes = 0

    def open(self, partition: int, offset: int) -> InFlight:
        """Record that a request has been read. Call it in the order of the partition's messages."""
        in_flight = InFlight(partition, offset)
        with self._changed:
            self._open.setdefault(partition, deque()).append(in_flight)
            self._next[partition] = offset + 1
            self.unconfirmed += 1
        return in_flight

    def skip_to(self, partition: int, offset: int) -> None:
        """Count all else before this offset as answered. Every request before it must have been opened."""
        if offset > self._next.get(partition, 0):
            self.confirm(self.open(partition, offset - 1))

    def weigh(self, in_flight: InFlight, output_bytes: int) -> None:
        """Record the size of a request's outputs, before they are sent."""
        with self._changed:
            in_flight.output_bytes, in_flight.is_answered = output_bytes, True
            self.unconfirmed_bytes += output_bytes

    def oldest(self) -> list[InFlight]:
        """The request that holds each partition back."""
        with self._changed:
            return [queue[0] for queue in self._open.values() if queue]

    def confirm(self, in_flight: InFlight) -> None:
        """Record that the broker has all of a request's outputs."""
        with self._changed:
            in_flight.done = True
            self.unconfirmed -= 1
            self.unconfirmed_bytes -= in_flight.output_bytes
            queue = self._open.get(in_flight.partition)
            while queue and queue[0].done:
                self._safe[in_flight.partition] = queue.popleft().offset + 1
            if not queue:
                self._changed.notify_all()

    def take_safe(self) -> dict[int, int]:
        """The next offset to read, for each partition that has advanced since the last call."""
        with self._changed:
            safe, self._safe = self._safe, {}
        return safe

    def wait(self, partitions: Iterable[int] | None, timeout_s: float) -> bool:
        """Wait until these partitions, or all, have nothing in flight, and say whether they have."""
        with self._changed:
            watched = list(self._open if partitions is None else partitions)
            return self._changed.wait_for(lambda: not any(map(self._open.get, watched)), timeout_s)

    def forget(self, partitions: Iterable[int]) -> None:
        """Drop partitions that have another owner now, so that a late confirmation cannot move their offsets."""
        with self._changed:
            for partition in partitions:
                self._open.pop(partition, None)
                self._safe.pop(partition, None)
                self._next.pop(partition, None)
