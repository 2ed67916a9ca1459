"""What each example adds to a log table or to a counter, and from when."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rankstream.features.columns.keys import Key, join_key
from rankstream.features.columns.layouts import Vocabulary
from rankstream.features.columns.types import Array
from rankstream.features.columns.values import as_text, to_texts
from rankstream.features.compiler.planner import key_outputs
from rankstream.features.graph.counters import ACTION_KEY, IMPRESSION, CounterTable
from rankstream.features.graph.tables import LogTable, Sum
from rankstream.features.runtime.batch import FeatureBatch
from rankstream.models.wire.messages import Outcome
from rankstream.offline.data.log import Logged
from rankstream.offline.data.shown import shown_rows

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
    rows, keys, actions = shown_rows(batch, evaluated.frame).tolist(), Vocabulary(), Vocabulary()
    columns = (to_texts(evaluated.values(name)) for name in key_outputs(table))
    parts = {part: [column[row] for row in rows] for part, column in zip(table.key_nodes, columns, strict=True)}
    if isinstance(table, LogTable):
        events = _logged(table, batch, join_key(list(parts.values())))
    else:
        events = _counted(table, batch, parts, actions)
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
    table: CounterTable, batch: Sequence[Logged], parts: dict[str, list[str | None]], actions: Vocabulary
) -> Iterator[_Event]:
    """A collected outcome has the keys that the live counters saw. For any other, they come from its request."""
    # An imported example that records no impressions had one for each action that it showed.
    implied = {
        logged.place: not (
            logged.example.attempt or any(o.event.casefold() == IMPRESSION for o in logged.example.outcomes)
        )
        for logged in batch
    }
    for row, (logged, position, outcomes) in enumerate(_shown(batch)):
        action = str(logged.example.actions[position].id)
        for outcome in [*outcomes, *[Outcome(action, IMPRESSION)] * implied[logged.place]]:
            if (event := outcome.event.casefold()) in table.events:
                known = {name: column[row] for name, column in parts.items()} if outcome.keys is None else outcome.keys
                (key,) = join_key([[action if name == ACTION_KEY else as_text(known.get(name))] for name in table.key])
                amounts = [actions[action]] if table.size else [counted == event for counted in table.events]
                yield key, visible_from(logged, outcome.timestamp), amounts
