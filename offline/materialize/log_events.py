"""The occurrences in a log's examples, from which `features/counting.py` gives what they add to each table."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from rankstream.features.columns.actions import id_texts
from rankstream.features.columns.frame import Frame
from rankstream.features.columns.keys import join_key
from rankstream.features.columns.layouts import concatenated, object_array, picked
from rankstream.features.columns.types import Index
from rankstream.features.columns.values import as_text
from rankstream.features.compiler.outputs import KeyPart
from rankstream.features.counting import (
    CountedTable,
    Increments,
    MissingKey,
    Occurrence,
    Tally,
    event_time_ms,
    keys_of,
)
from rankstream.features.graph.counters import ACTION_KEY, IMPRESSION, RESPONSE, CounterTable
from rankstream.features.runtime.batch import FeatureBatch, key_texts
from rankstream.offline.data.event_log import decode_occurrence
from rankstream.offline.data.log import Entry
from rankstream.offline.data.logged import Logged
from rankstream.offline.data.shown import action_rows, shown_rows
from rankstream.ranking.messages.feedback import Windows
from rankstream.ranking.messages.requests import Outcome


class Events(NamedTuple):
    """What some occurrences add to one table, with the arrival and the origin of each increment."""

    increments: Increments
    arrivals_ms: Index
    origins_ms: Index


class EventGatherer:
    """The gatherer of one table's `Events`."""

    def __init__(self, table: CountedTable) -> None:
        self.table, self.tally = table, Tally(table)
        self._arrivals_ms: list[int] = []
        self._origins_ms: list[int] = []

    def add(self, occurrence: Occurrence) -> MissingKey | None:
        """Add an occurrence if the table counts it. It returns the reason if that fails for want of a key."""
        if not self.tally.counts(occurrence.event):
            return None
        keys = keys_of(self.table, occurrence)
        if isinstance(keys, MissingKey):
            return keys
        self.tally.add(occurrence, keys)
        self._arrivals_ms.append(occurrence.arrival_ms)
        self._origins_ms.append(occurrence.origin_ms)
        return None

    def add_columns(
        self, events: Sequence[str], values: Sequence[float], times_ms: Sequence[int], sizes: Sequence[int], keys: Any
    ) -> None:
        """Add occurrences as `Tally.add_columns` takes them, each of which arrived at its own time."""
        self.tally.add_columns(events, values, times_ms, sizes, keys)
        self._arrivals_ms += times_ms
        self._origins_ms += times_ms

    def events(self) -> Events:
        """All that was added."""
        return Events(
            self.tally.increments(), self.tally.spread(self._arrivals_ms), self.tally.spread(self._origins_ms)
        )


class _Keys(NamedTuple):
    """The keys that one example gives one table."""

    logged: Logged
    ids: Sequence[str]
    rows: Sequence[int]
    """The row of each action in `columns`."""
    columns: Mapping[str, Sequence[str | None]]

    def at(self, positions: Sequence[int]) -> dict[str, str | list[str | None] | None]:
        """The keys of some actions."""
        rows = [self.rows[position] for position in positions]
        return {part: [column[row] for row in rows] for part, column in self.columns.items()}

    def occurrence(self, event: str, positions: Sequence[int], time_ms: int | None = None) -> Occurrence:
        """An event on some actions."""
        clock = self.logged.clock
        visible_ms = _visible_ms(self.logged, time_ms)
        actions = [self.ids[position] for position in positions]
        return Occurrence(event, actions, visible_ms, visible_ms, request_keys=self.at(positions), request_ms=clock)


def add_examples(
    gatherer: EventGatherer,
    entries: Sequence[Entry],
    batch: Sequence[Logged],
    evaluated: FeatureBatch,
    windows: Windows,
) -> None:
    """Add what some examples have for a table. `evaluated` has the outputs of `key_outputs`."""
    table = gatherer.table
    outputs = [KeyPart(table.name, part) for part in table.key_nodes]
    columns = {output.part: key_texts(output, evaluated.values(output)) for output in outputs}
    if not isinstance(table, CounterTable):
        _add_to_log_table(gatherer, entries, batch, evaluated.frame, columns)
        return
    for number, (entry, logged) in enumerate(zip(entries, batch, strict=True)):
        ids = id_texts(action.id for action in logged.example.actions)
        keys = _Keys(logged, ids, action_rows(logged, number, evaluated.frame).tolist(), columns)
        for occurrence in (*_for_counter(keys, entry), *_completed(keys, entry, table, windows)):
            gatherer.add(occurrence)


def _add_to_log_table(
    gatherer: EventGatherer,
    entries: Sequence[Entry],
    batch: Sequence[Logged],
    frame: Frame,
    columns: Mapping[str, Sequence[str | None]],
) -> None:
    """A log table counts the actions that were seen, and their outcomes, under the keys of their request."""
    pairs = zip(entries, batch, strict=True)
    seen = [Logged(logged.example, "", 0, {}) if entry.is_only_counted else logged for entry, logged in pairs]
    actions = concatenated(frame.by_row([logged.example.actions for logged in batch]))
    ids = id_texts([action.id for action in actions])
    keys_by_row = join_key([ids if part == ACTION_KEY else columns[part] for part in gatherer.table.key])
    keys = picked(keys_by_row, shown_rows(seen, frame))
    sizes = [len(logged.outcomes) for logged in seen]
    if gatherer.tally.counts(RESPONSE):
        times_ms = [event_time_ms(None, logged.clock) for logged in seen]
        shown_keys = object_array(keys)
        is_open = np.array([logged.open_outcomes is not None for logged in seen], bool)
        shown_keys[is_open.repeat(sizes)] = None
        gatherer.add_columns([RESPONSE] * len(seen), [1.0] * len(seen), times_ms, sizes, shown_keys.tolist())

    outcomes_by_row = concatenated(logged.outcomes.values() for logged in seen)
    examples_by_row = object_array(seen).repeat(sizes)
    rows_with_outcomes = compress(zip(keys, examples_by_row, outcomes_by_row, strict=True), outcomes_by_row)
    earned = []
    for key, logged, outcomes in rows_with_outcomes:
        for outcome in outcomes:
            event = outcome.event.casefold()
            if gatherer.tally.counts(event):
                earned.append((event, outcome.value, _visible_ms(logged, outcome.timestamp), 1, key))
    if earned:
        gatherer.add_columns(*zip(*earned, strict=True))


def _visible_ms(logged: Logged, time_ms: int | None) -> int:
    """The time from which an example's event counts. In a log with no times, that is from the next example on."""
    return event_time_ms(None if logged.example.timestamp is None else time_ms, logged.clock)


def _outcomes(logged: Logged) -> Iterator[tuple[int, Outcome]]:
    return ((position, outcome) for position, outcomes in logged.outcomes.items() for outcome in outcomes)


def _for_counter(keys: _Keys, entry: Entry) -> Iterator[Occurrence]:
    """The occurrences of an example that are not among the data directory's events."""
    logged, example = keys.logged, keys.logged.example
    if not entry.is_open and (not entry.has_logged_events or example.keys is None):
        answered = set(keys.ids if example.ranking is None else (str(shown.id) for shown in example.ranking))
        yield keys.occurrence(RESPONSE, [position for position, action in enumerate(keys.ids) if action in answered])
    if entry.has_logged_events:
        return
    for position, outcome in _outcomes(logged):
        occurrence = keys.occurrence(outcome.event.casefold(), [position], outcome.timestamp)
        texts = ((name, as_text(value)) for name, value in (outcome.keys or {}).items())
        occurrence.own_keys = {name: text for name, text in texts if text is not None}
        yield occurrence
    # An imported example that records no impressions had one for each action that it showed.
    if not (
        example.attempt or entry.is_open or any(outcome.event.casefold() == IMPRESSION for outcome in example.outcomes)
    ):
        yield keys.occurrence(IMPRESSION, list(logged.outcomes))


def _completed(keys: _Keys, entry: Entry, table: CounterTable, windows: Windows) -> Iterator[Occurrence]:
    """The logged events of an example that lacked a key of a counter, with that key computed now."""
    lines = [line for name, line in entry.keyless_events if name == table.name]
    positions = {action: position for position, action in enumerate(keys.ids)} if lines else {}
    clock, was_joined = keys.logged.clock, keys.logged.example.keys is not None
    for occurrence in map(decode_occurrence, lines):
        if occurrence.request_keys is None and was_joined:  # The join has found it too late, or completed it.
            continue
        is_in_window = abs((occurrence.request_ms or occurrence.arrival_ms) - clock) <= windows.of(occurrence.event)
        if is_in_window and all(action in positions for action in occurrence.actions):
            yield replace(
                occurrence,
                time_ms=event_time_ms(occurrence.time_ms, clock),
                request_keys=keys.at([positions[action] for action in occurrence.actions]),
                request_ms=occurrence.request_ms or clock,
                failed_keys=[],
                key_recipes={},
            )
