"""What each example adds to a log table or to a counter, and from when."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rankstream.features.columns.keys import Key, join_key
from rankstream.features.columns.layouts import Vocabulary
from rankstream.features.columns.types import Array
from rankstream.features.columns.values import as_text, to_texts
from rankstream.features.compiler.planner import key_outputs
from rankstream.features.graph.counters import ACTION_KEY, IMPRESSION, RESPONSE, CounterTable
from rankstream.features.graph.tables import LogTable, Sum
from rankstream.features.runtime.batch import FeatureBatch
from rankstream.models.wire.messages import Outcome
from rankstream.offline.data.log import Logged
from rankstream.offline.data.shown import action_rows, shown_rows

Counted = LogTable | CounterTable
_Event = tuple[Key | None, int, Sequence[float]]


def visible_from(logged: Logged, outcome_time: int | None = None) -> int:
    """When an event enters the tables: at its own time, but always after its own request."""
    timed = logged.example.timestamp is not None
    return max(logged.clock + 1, (outcome_time or 0) if timed else 0)


def record_type(table: Counted) -> np.dtype[Any]:
    """The NumPy type of a table's events. It is big-endian, so that records sort as plain bytes, in place."""
    return np.dtype([("code", ">u4"), ("time", ">u8"), ("amounts", ">f8", (len(table.columns),))])


def lists_actions(table: Counted) -> bool:
    """Whether a table lists recent actions, and not counts."""
    return isinstance(table, CounterTable) and bool(table.size)


class Events(NamedTuple):
    """One chunk's events.

    A record's code counts `keys` from 1, and in a list of actions its amount counts `actions`.
    """

    keys: Sequence[Key]
    actions: Sequence[str]
    records: Array


def events_of(table: Counted, batch: Sequence[Logged], evaluated: FeatureBatch) -> Events:
    """What some examples add to a table. `evaluated` has the outputs of `compile_keys`."""
    keys, actions, frame = Vocabulary(), Vocabulary(), evaluated.frame
    columns = {
        part: to_texts(evaluated.values(name)) for part, name in zip(table.key_nodes, key_outputs(table), strict=True)
    }
    if isinstance(table, LogTable):
        rows = shown_rows(batch, frame).tolist()
        events = _logged(table, batch, join_key([[column[row] for row in rows] for column in columns.values()]))
    else:
        events = (
            event
            for number, logged in enumerate(batch)
            for event in _counted(table, logged, columns, action_rows(logged, number, frame).tolist(), actions)
        )
    records = [(keys[key], time, amounts) for key, time, amounts in events if key is not None]
    return Events(keys.words[1:], actions.words[1:], np.array(records, record_type(table)))


def _shown(batch: Sequence[Logged]) -> Iterator[tuple[Logged, int, list[Outcome]]]:
    return ((logged, position, outcomes) for logged in batch for position, outcomes in logged.outcomes.items())


def _logged(table: LogTable, batch: Sequence[Logged], keys: Sequence[Key | None]) -> Iterator[_Event]:
    aggregates = list(table.aggregates.values())
    shown = [float(aggregate.event is None) for aggregate in aggregates]
    events = [aggregate.event and aggregate.event.casefold() for aggregate in aggregates]
    for key, (logged, _, outcomes) in zip(keys, _shown(batch), strict=True):
        if None in events:
            yield key, visible_from(logged), shown
        for outcome in outcomes:
            if (event := outcome.event.casefold()) in events:
                amounts = [
                    (counted == event) * (outcome.value if isinstance(aggregate, Sum) else 1.0)
                    for aggregate, counted in zip(aggregates, events, strict=True)
                ]
                yield key, visible_from(logged, outcome.timestamp), amounts


def _counted(
    table: CounterTable,
    logged: Logged,
    columns: Mapping[str, Sequence[str | None]],
    rows: Sequence[int],
    actions: Vocabulary,
) -> Iterator[_Event]:
    """Each part of a key is the outcome's own, or else its request's, as in the live counters."""
    example = logged.example
    ids = [str(action.id) for action in example.actions]
    events = [(position, outcome) for position, outcomes in logged.outcomes.items() for outcome in outcomes]
    # An imported example that records no impressions had one for each action that it showed.
    if not (example.attempt or any(outcome.event.casefold() == IMPRESSION for outcome in example.outcomes)):
        events += [(position, Outcome(ids[position], IMPRESSION)) for position in logged.outcomes]
    if RESPONSE in table.events:
        answered = set(ids if example.ranking is None else (str(entry.id) for entry in example.ranking))
        events += [(position, Outcome(action, RESPONSE)) for position, action in enumerate(ids) if action in answered]
    for position, outcome in events:
        if (event := outcome.event.casefold()) in table.events:
            known = {name: column[rows[position]] for name, column in columns.items()}
            known |= {name: as_text(value) for name, value in (outcome.keys or {}).items() if value is not None}
            (key,) = join_key([[ids[position] if name == ACTION_KEY else known.get(name)] for name in table.key])
            amounts = [actions[ids[position]]] if table.size else [counted == event for counted in table.events]
            yield key, visible_from(logged, outcome.timestamp), amounts
