"""The indexes of a live table's vectors, which each process builds from Redis and keeps current on a thread."""

import logging
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from rankstream.features.candidates.vector_index import VectorIndex
from rankstream.features.columns.keys import Key
from rankstream.features.graph.tables import LiveTable
from rankstream.features.runtime.versions import versioned_columns
from rankstream.ranking.formats.rows import as_row
from rankstream.stream.live.table_view import Entry, decode_entries
from rankstream.stream.live.views import SHARDS, View
from rankstream.stream.telemetry.logs import Throttle

log = logging.getLogger(__name__)

_ROWS_A_STEP = 64
"""A search waits for one step at most."""
_IDLE_S, _RETRY_S, _PATIENCE_S = 0.2, 0.5, 30.0


class LiveVectors:
    """The indexes of some columns of one table. Tell it of every change with `note` or `rescan`."""

    def __init__(self, view: View, table: LiveTable, columns: Iterable[str], stopping: threading.Event) -> None:
        self.indexes: dict[str, VectorIndex] = {}
        """The index of each column. There is none until the table has been read."""
        self._lengths = {column: table.columns[column].size or 0 for column in columns}
        self.behind_since_s: float | None = None
        """The time of the oldest change that the indexes lack, if they lack one."""
        self._view, self._columns, self._stopping = view, versioned_columns(table), stopping
        self._changes: dict[Key, Entry] = {}
        self._needs_scan = False
        self._waiting_since_s: float | None = None
        self._worked_s = time.monotonic()
        self._condition, self._warnings = threading.Condition(), Throttle(log)
        threading.Thread(target=self._run, name="rankstream-live-vectors", daemon=True).start()

    def note(self, winners: Iterable[tuple[Key, Entry]]) -> None:
        """Take some keys' new entries."""
        with self._condition:
            self._changes.update(winners)
            self._wake()

    def rescan(self) -> None:
        """Read the whole table again, as is needed when some changes were missed."""
        with self._condition:
            self._changes, self._needs_scan = {}, True
            self._wake()

    def wait_until_built(self) -> None:
        """Wait for the first scan, for as long as it makes progress."""
        while not self.indexes and time.monotonic() - self._worked_s < _PATIENCE_S:
            time.sleep(0.01)

    def _wake(self) -> None:
        self._waiting_since_s = self._waiting_since_s or time.monotonic()
        self.behind_since_s = self.behind_since_s or self._waiting_since_s
        self._condition.notify()

    def _run(self) -> None:
        while not self._stopping.is_set():
            with self._condition:
                self.behind_since_s = self._waiting_since_s
                self._condition.wait_for(lambda: self._waiting_since_s, _IDLE_S)
                changes, needs_scan = self._changes, self._needs_scan
                self._changes, self._needs_scan, self._waiting_since_s = {}, False, None
            try:
                if needs_scan:
                    self.indexes = {column: self._built(column) for column in self._lengths}
                self._apply(changes)
            except Exception as error:  # Whatever it is, the indexes must not stay behind for good.
                self._warnings.warning("live_data", f"the vectors of {self._view} cannot be read: {error}")
                self._stopping.wait(_RETRY_S)
                self.rescan()

    def _built(self, column: str) -> VectorIndex:
        """A new index of a column. The old one serves meanwhile."""
        return VectorIndex.of(self._lengths[column], self._stored_vectors(column))

    def _stored_vectors(self, column: str) -> Iterator[tuple[Key, Any]]:
        for shard in range(SHARDS):
            for value in dict(self._view.rows(shard)).values():
                winner, *_ = decode_entries(value)
                if winner.key is not None:
                    yield winner.key, self._vector(winner, column)
            self._worked_s = time.monotonic()

    def _apply(self, winners: Mapping[Key, Entry]) -> None:
        changes = list(winners.items())
        for column, index in self.indexes.items():
            for start in range(0, len(changes), _ROWS_A_STEP):
                some = changes[start : start + _ROWS_A_STEP]
                index.update([(key, self._vector(winner, column)) for key, winner in some])
            if index.is_outgrown:
                self.rescan()

    def _vector(self, winner: Entry, column: str) -> Any:
        return as_row(self._columns, winner.cells)[column] if winner.cells else None
