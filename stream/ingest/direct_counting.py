"""The counting of a server that has no Kafka, which writes each event straight to Redis."""

import threading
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
        self._offset, self._lock = 0, threading.Lock()

    def add(self, value: bytes) -> None:
        """Count one record. If that raises `Unavailable`, it is tried again with the next, so a repeat is harmless."""
        with self._lock:
            self._offset += 1
            for view, increment in self._joiner.increments(self._offset, unix_ms(), value):
                self._unwritten[view].append(increment)
            for view, increments in list(self._unwritten.items()):
                del increments[:-_MOST_UNWRITTEN]
                self._views[view].add(increments)
                del self._unwritten[view]
