"""The source that finds the actions which people went on to after those of a history."""

from dataclasses import KW_ONLY, dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from rankstream.features.columns.frame import Arguments
from rankstream.features.columns.layouts import Codes, Column, Lists, Numbers, Objects, Vocabulary, object_array
from rankstream.features.columns.types import ANY, FLOAT, STRING, DataType, list_of
from rankstream.features.errors import GraphError
from rankstream.features.graph.candidates import DEPTH, CandidateSource, Declaring, Found, SourceNodes
from rankstream.features.graph.counters import CounterTable
from rankstream.features.graph.durations import window_ms
from rankstream.features.graph.nodes import Node, Op, apply, caller, expression_of
from rankstream.features.graph.recipes import recipe
from rankstream.features.graph.tables import SourceTable, Table, event_name
from rankstream.features.kernels import Doubles, Integers, Out, kernel
from rankstream.features.transforms.histories import latest

HISTORY, PREVIOUS = "history", "previous"
STEPS_APART = 10
"""The greatest distance in a history at which two actions count as visited together."""
_MOST_LATEST = 100
_FOLLOWERS = 100
"""How many of the latest actions after each one a live table keeps."""
_FOLLOWER_WEIGHTS = np.power(0.98, np.arange(_FOLLOWERS), dtype=np.float64)
_HISTORY_WEIGHTS = 1 / np.arange(1.0, _MOST_LATEST + 1)


@dataclass(frozen=True, eq=False)
class CoVisits(SourceTable):
    """A table of the actions that were visited with each action, with their scores, which training learns."""


@dataclass(frozen=True, eq=False)
class CoVisited(CandidateSource):
    """A source of the actions that others went on to after the `latest` ones of a history, which is oldest first.

    Training learns that from the log's outcomes with this `event`. With a `window`, feedback keeps it current instead.

    >>> candidates(also=CoVisited(graph.shared.seen, event="click"))
    ['c']
    """

    history: Node
    _: KW_ONLY
    event: str
    size: int = 100
    latest: int = 10
    window: str = ""

    def declare(self, graph: Declaring, name: str) -> SourceNodes:
        if not 1 <= self.latest <= _MOST_LATEST:
            raise GraphError(f"{caller()}: latest must be from 1 to {_MOST_LATEST}")
        table = self._live_table(name) if self.window else self._learnt_table(name)
        same = (other for other in graph.tables.values() if _holds_the_same(table, other))
        table = next(same, None) or graph.add_table(table)
        rows = table[latest(self.history, self.latest)]
        return SourceNodes.of(graph, name, apply(_AddUp(), rows))

    def _learnt_table(self, name: str) -> Table:
        columns = {"actions": list_of(STRING), "scores": list_of(FLOAT)}
        history = expression_of(latest(self.history, STEPS_APART))
        return CoVisits(name, columns, None, caller(), event_name(self.event), {HISTORY: history})

    def _live_table(self, name: str) -> Table:
        return CounterTable(
            name=name,
            columns={"actions": list_of(STRING)},
            key=(PREVIOUS,),
            where=caller(),
            key_nodes={PREVIOUS: expression_of(apply(_Last(), latest(self.history, 1)))},
            window_ms=window_ms(self.window),
            half_life_ms=0,
            events=(event_name(self.event),),
            size=_FOLLOWERS,
        )


def _holds_the_same(table: Any, other: Any) -> bool:
    """Whether another source has declared a table's rows, so that the two can share them."""

    def meaning(one: Any) -> object:
        counted = replace(one, name="").id if isinstance(one, CounterTable) else one.event
        return counted, [recipe(node, str) for node in one.key_nodes.values()]

    return type(table) is type(other) and table.name != other.name and meaning(table) == meaning(other)


@dataclass(frozen=True)
class _Last(Op):
    def result_type(self, *inputs: DataType) -> DataType:
        return STRING

    def run(self, arguments: Arguments) -> Column:
        return Objects([ids[-1] if ids else None for ids in arguments.objects(0)])


@dataclass(frozen=True)
class _AddUp(Op):
    """An op that adds up the rows of a history's actions, of which the latest weigh most."""

    def result_type(self, *inputs: DataType) -> DataType:
        return ANY

    def run(self, arguments: Arguments) -> Column:
        histories = arguments.lists(0)
        actions = histories.items.field("actions").lists()
        is_learnt = isinstance(arguments.types[0].leaf.owner, CoVisits)
        scores = histories.items.field("scores").lists().items if is_learnt else _by_recency(actions)
        coded = actions.items if isinstance(actions.items, Codes) else Vocabulary().encode(actions.items.objects())
        words, results = coded.vocabulary.mapped(object_array), []
        for first, last in pairwise(histories.bounds.tolist()):
            bounds = actions.bounds[first : last + 1]
            codes, totals = np.empty(bounds[-1] - bounds[0], np.intp), np.empty(bounds[-1] - bounds[0])
            count = _add_up(coded.codes, scores.floats(), bounds, _HISTORY_WEIGHTS, codes, totals)
            best = (-totals[:count]).argsort(kind="stable")[:DEPTH]
            results.append(Found(words[codes[best]].tolist(), totals[best]))
        return Objects(results)


def _by_recency(followers: Lists) -> Numbers:
    """The weight of each action in lists that are oldest first."""
    ends = followers.bounds[1:].repeat(followers.lengths)
    return Numbers(_FOLLOWER_WEIGHTS.take(ends - 1 - np.arange(len(ends)), mode="clip"))


@kernel
def _add_up(
    codes: Integers, scores: Doubles, bounds: Integers, weights: Doubles, distinct: Out[Integers], totals: Out[Doubles]
) -> int:
    """Each code's weighted total over some lists, the last list first. It returns the number of distinct codes."""
    slots = np.full(2 << int(np.log2(2 * len(distinct) + 1)), -1)
    mask, count = len(slots) - 1, 0
    for age in range(len(bounds) - 1):
        row = len(bounds) - 2 - age
        for at in range(bounds[row], bounds[row + 1]):
            slot = codes[at] * 0x9E3779B1 >> 7 & mask
            while slots[slot] >= 0 and distinct[slots[slot]] != codes[at]:
                slot = (slot + 1) & mask
            if slots[slot] < 0:
                slots[slot], distinct[count], totals[count] = count, codes[at], 0.0
                count += 1
            totals[slots[slot]] += weights[age] * scores[at]
    return count
