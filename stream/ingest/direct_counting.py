"""The counting of a server that has no Kafka, which writes each event straight to Redis."""

import threading
import uuid
from collections import Counter, defaultdict
from collections.abc import Sequence

from rankstream.models.clock import unix_ms
from rankstream.models.counting import EventJoiner
from rankstream.models.stores.counters import CounterView, Increment

_MOST_UNWRITTEN = 100_000


class DirectCounting:
    """A thread-safe writer of events and responses to some counters."""

    def __init__(self, views: Sequence[CounterView], fates: Counter[tuple[str, str]]) -> None:
        self._views, self._joiner = views, EventJoiner([view.table for view in views], {}, fates)
        self._unwritten: dict[int, list[Increment]] = defaultdict(list)
        self._attempts: dict[int, list[Increment]] = {}
        """The increments of each view that Redis may have taken in part. They go again as they were."""
        self._name, self._time_ms = uuid.uuid4().hex[:12], 0
        self._offset, self._lock = 0, threading.Lock()

    def add(self, value: bytes) -> None:
        """Count one record. If that raises `Unavailable`, it is tried again with the next, so a repeat is harmless."""
        with self._lock:
            self._offset += 1
            for view, increment in self._joiner.increments(self._offset, unix_ms(), value):
                self._unwritten[view].append(increment)
                del self._unwritten[view][:-_MOST_UNWRITTEN]
            while self._attempts or self._unwritten:
                if not self._attempts:
                    self._attempts, self._unwritten = self._unwritten, defaultdict(list)
                    self._time_ms = max(self._time_ms + 1, unix_ms())
                for view, increments in self._attempts.items():
                    self._views[view].add(increments, self._name, self._time_ms)
                self._attempts = {}
