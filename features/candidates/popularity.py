"""The source that finds the actions which have had an event most often."""

from dataclasses import KW_ONLY, dataclass
from functools import lru_cache

import numpy as np

from rankstream.features.columns.frame import Arguments
from rankstream.features.columns.layouts import Column, Objects
from rankstream.features.columns.types import ANY, FLOAT, STRING, Array, DataType, list_of
from rankstream.features.graph.candidates import DEPTH, NOTHING, CandidateSource, Declaring, Found, SourceNodes
from rankstream.features.graph.counters import ACTION_KEY, CounterRow, Leaderboard, field_name
from rankstream.features.graph.durations import window_ms
from rankstream.features.graph.nodes import Input, Node, Op, apply, caller, expression_of
from rankstream.features.graph.tables import SourceTable, event_name

GROUP = "group"
EVERYONE = ""
"""The group of a source that has no `by`."""


@dataclass(frozen=True, eq=False)
class LearntLeaders(SourceTable):
    """A table of each group's most popular actions in the log, with their counts."""


@dataclass(frozen=True, eq=False)
class EventCounts(SourceTable):
    """A table of how often the log has an event, by group and action."""


@dataclass(frozen=True, eq=False)
class Popular(CandidateSource):
    """A source of the actions that have had this `event` most often. An action's score is its count.

    With a `window`, feedback keeps the counts current. With none, training counts the whole log. `by` gives each event
    a group, such as its item's category. `within` is the group that a request wants, which by default is its own `by`.

    >>> candidates(best=Popular(event="click", size=1))
    ['c']
    """

    _: KW_ONLY
    event: str
    window: str = ""
    by: Node | None = None
    within: Input | None = None
    size: int = 50

    def declare(self, graph: Declaring, name: str) -> SourceNodes:
        by = EVERYONE if self.by is None else self.by
        within = by if self.within is None else self.within
        if self.window:
            leaderboard = graph.add_table(self._leaderboard(graph, name))
            return SourceNodes.of(graph, name, apply(_FoundInLeaderboard(), leaderboard[within].leaders))
        learnt_from = caller(), event_name(self.event), {GROUP: expression_of(by)}
        columns = {"actions": list_of(STRING), "scores": list_of(FLOAT)}
        leaders = graph.add_table(LearntLeaders(name, columns, None, *learnt_from))
        counts = graph.add_table(EventCounts(f"{name}.counts", {"count": FLOAT}, (GROUP, ACTION_KEY), *learnt_from))
        found = apply(_FoundInLists(), leaders[within].actions, leaders[within].scores)
        return SourceNodes.of(graph, name, found, counts[within, graph.action.id].count)

    def _leaderboard(self, graph: Declaring, name: str) -> Leaderboard:
        groups = {} if self.by is None else {field_name(expression_of(self.by)) or GROUP: expression_of(self.by)}
        key_nodes = groups | {ACTION_KEY: expression_of(graph.action.id)}
        return Leaderboard(
            name=name,
            columns={"leaders": ANY},
            key=tuple(key_nodes),
            where=caller(),
            key_nodes=key_nodes,
            window_ms=window_ms(self.window),
            half_life_ms=0,
            events=(event_name(self.event),),
            size=None,
        )


def _leading(counts: Array) -> Array:
    """The positions of the greatest counts above zero, the greatest first. The earlier position wins a tie."""
    positions = np.flatnonzero(counts > 0)
    if len(positions) > DEPTH:
        least = np.partition(counts[positions], -DEPTH)[-DEPTH]
        positions = positions[counts[positions] >= least]
    return positions[(-counts[positions]).argsort(kind="stable")[:DEPTH]]


def leaderboard_row(actions: Array, counts: Array) -> CounterRow:
    """The row of one group, from its actions in alphabetical order and their counts."""
    positions = _leading(counts)
    return (*actions[positions].tolist(), *counts[positions].astype(np.int64).tolist())


@dataclass(frozen=True)
class _FoundInLeaderboard(Op):
    def result_type(self, *inputs: DataType) -> DataType:
        return ANY

    def run(self, arguments: Arguments) -> Column:
        return Objects(list(map(_found_in_row, arguments.objects(0))))


@lru_cache(64)
def _found_in_row(row: CounterRow | None) -> Found:
    return Found(row[: len(row) // 2], np.array(row[len(row) // 2 :], float)) if row else NOTHING


@dataclass(frozen=True)
class _FoundInLists(Op):
    is_costly = True

    def result_type(self, *inputs: DataType) -> DataType:
        return ANY

    def run(self, arguments: Arguments) -> Column:
        rows = zip(arguments.objects(0), arguments.objects(1), strict=True)
        return Objects([Found(ids, np.array(scores)) if ids else NOTHING for ids, scores in rows])
