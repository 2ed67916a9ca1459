"""The pass over a log that computes its log tables and counters, and the counters' backfills."""

import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path

import msgspec
import numpy as np

from rankstream.features.counting import CountedTable, MissingKey, Occurrence
from rankstream.features.errors import RankstreamError
from rankstream.features.graph.counters import CounterTable
from rankstream.features.runtime.batch import FeatureBatch
from rankstream.models.packages.manifest import Coverage
from rankstream.offline.data.event_log import event_files, logged_occurrences, read_coverage
from rankstream.offline.data.log import Entry, Log, Span, in_chunks
from rankstream.offline.data.logged import Logged, with_earning_actions
from rankstream.offline.materialize.log_events import EventGatherer, Events, add_examples
from rankstream.offline.materialize.log_tables import HistoryWriter
from rankstream.ranking.algorithms.algorithm import Algorithm
from rankstream.ranking.clock import unix_ms
from rankstream.ranking.counters.rows import Forgotten, RowLayout, Rows, decode_row, encode_row, rows_of
from rankstream.ranking.messages.feedback import join_windows

_OCCURRENCES_A_STEP = 10_000


def events_of_chunk(
    algorithm: Algorithm,
    tables: Sequence[CountedTable],
    chunk: Sequence[Entry],
    read: Callable[[Entry], Logged],
    compute_keys: Callable[[Sequence[Logged]], FeatureBatch],
) -> list[Events]:
    """What some examples add to each table. Any process can compute that."""
    gatherers, windows = [EventGatherer(table) for table in tables], join_windows([algorithm.join_windows_ms])

    def add(entries: Sequence[Entry]) -> None:
        batch = [with_earning_actions(read(entry), algorithm.graph.action_type) for entry in entries]
        evaluated = compute_keys(batch)
        for gatherer in gatherers:
            add_examples(gatherer, entries, batch, evaluated, windows)

    scored = [entry for entry in chunk if not entry.is_failure]
    if scored:
        add(scored)
    for entry in chunk:
        if entry.is_failure:
            with suppress(RankstreamError):  # What failed it then may fail its keys now.
                add([entry])
    return [gatherer.events() for gatherer in gatherers]


class Backfill:
    """The rows that a counter has at the end of a log."""

    def __init__(self, table: CounterTable, collected: Coverage | None) -> None:
        self._table, self._layout, self._collected = table, RowLayout(table), collected
        self._now_ms = unix_ms()
        self._rows: dict[bytes, bytes] = {}
        self._arrivals_ms: list[int] = []

    def add(self, events: Events) -> None:
        """Add those of some events that still count, and that are from before the point where the topic takes over."""
        until_ms = self._collected.until_ms if self._collected else self._now_ms
        is_covered = events.arrivals_ms <= until_ms
        if is_covered.any():
            self._arrivals_ms += [int(events.arrivals_ms.min()), int(events.arrivals_ms[is_covered].max())]
        is_kept = is_covered & (events.increments.times_ms >= self._now_ms - self._table.life_ms)
        if not np.any(is_kept):
            return
        for field, row in rows_of(
            self._table, events.increments.where(is_kept), events.origins_ms[is_kept], Forgotten()
        ):
            whole = self._layout.added(decode_row(self._rows[field]), row) if field in self._rows else row
            self._rows[field] = encode_row(self._layout.trimmed(whole, self._now_ms))

    @property
    def coverage(self) -> Coverage | None:
        """What it covers. An imported log covers the time from its first event to its last."""
        if self._collected or not self._arrivals_ms:
            return self._collected
        last_ms = max(self._arrivals_ms)
        return Coverage(since_ms=min(self._arrivals_ms), until_ms=last_ms, examples_until_ms=last_ms)

    def rows(self) -> Rows:
        """The rows, in an order that depends only on them."""
        return ((field, decode_row(self._rows[field])) for field in sorted(self._rows))


class LogCounting:
    """One such pass. Give `add` the result of `events_of_chunk` for each of the `chunks`, and then call `finish`."""

    def __init__(self, tables: Sequence[CountedTable], log: Log, folder: Path, with_backfills: bool = False) -> None:
        self._tables, self._log = tables, log
        self._counters = [table for table in tables if isinstance(table, CounterTable)]
        self._coverage = read_coverage(log.folder) if self._counters else None
        self._writers = {table: HistoryWriter(table, folder) for table in tables}
        self.backfills = {table: Backfill(table, self._coverage) for table in self._counters if with_backfills}

    def chunks(self, until: int | None) -> Iterator[list[Entry]]:
        """The examples from the log's start, so that the first of a window do not find the tables empty.

        Counters also get those that could not be scored. With logged events they get all, for a whole backfill.
        """
        with closing(sqlite3.connect("")) as keyless:
            keyless.execute("CREATE TABLE events (request TEXT, counter TEXT, line BLOB)")
            for file in event_files(self._log.folder) if self._coverage else ():
                self._add_logged_events(file, keyless)
            keyless.execute("CREATE INDEX by_request ON events (request)")
            entries = self._log.entries(Span(None, None if self._coverage else until), failures=bool(self._counters))
            yield from in_chunks((self._with_events(entry, until, keyless) for entry in entries), False)

    def add(self, events: Sequence[Events]) -> None:
        """Add one chunk's events, which are in the order of the tables."""
        for table, of_table in zip(self._tables, events, strict=True):
            self._add(table, of_table)

    def finish(self) -> None:
        """Leave the files that `History` reads."""
        for writer in self._writers.values():
            writer.finish()

    def _add(self, table: CountedTable, events: Events) -> None:
        self._writers[table].add(events.increments)
        if isinstance(table, CounterTable) and table in self.backfills:
            self.backfills[table].add(events)

    def _add_logged_events(self, file: Path, keyless: sqlite3.Connection) -> None:
        """Count the events that have their keys. The others wait for their examples."""
        occurrences = logged_occurrences(file)
        while some := list(islice(occurrences, _OCCURRENCES_A_STEP)):
            for table in self._counters:
                gatherer = EventGatherer(table)
                for occurrence, line in some:
                    if _can_be_computed(gatherer.add(occurrence), occurrence):
                        keyless.execute("INSERT INTO events VALUES (?, ?, ?)", (occurrence.request, table.name, line))
                self._add(table, gatherer.events())

    def _with_events(self, entry: Entry, until: int | None, keyless: sqlite3.Connection) -> Entry:
        is_only_counted = entry.is_failure or (until is not None and entry.clock >= until)
        if not (self._coverage and entry.has_logged_events):
            return msgspec.structs.replace(entry, is_only_counted=is_only_counted, has_logged_events=False)
        found = keyless.execute("SELECT counter, line FROM events WHERE request = ?", (str(entry.id),))
        return msgspec.structs.replace(entry, is_only_counted=is_only_counted, keyless_events=found.fetchall())


def _can_be_computed(missing: MissingKey | None, occurrence: Occurrence) -> bool:
    """A key that a worker failed to compute stays missing, as it is in its counters, unless that had no package."""
    if missing is MissingKey.FAILED:
        return not occurrence.has_package
    return missing in (MissingKey.UNRECORDED, MissingKey.UNKNOWN_REQUEST)
