"""Candidates as a graph knows them: what a source finds, and the nodes that features can read of that."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple, Protocol

import msgspec
import numpy as np

from rankstream.features.columns.frame import Arguments
from rankstream.features.columns.keys import encode_keys, places_in_lists
from rankstream.features.columns.layouts import Column, Numbers
from rankstream.features.columns.types import Floats
from rankstream.features.errors import GraphError, brief, suggest
from rankstream.features.graph.nodes import Expression, Node, Op, apply, caller, expression_of
from rankstream.features.graph.tables import Table
from rankstream.features.kernels import Doubles, Out, kernel

DEPTH = 500
"""The most actions that a source lists for one request. Those past its `size` replace the ones that are left out."""
_MOST_SOURCES = 20


@dataclass(frozen=True, eq=False)
class Found:
    """The actions that one source has found for one request, best first. A `None` among them only takes a place."""

    ids: Sequence[str | None]
    scores: Floats
    search_deeper: Callable[[int], Sequence[str | None]] | None = None
    """A function that gives so many ids, for a source that can find more than it lists."""

    @cached_property
    def encoded_ids(self) -> bytes:
        """The ids in the form of `encode_keys`."""
        return encode_keys(self.ids)


NOTHING = Found((), np.empty(0))


@dataclass(frozen=True)
class RankInSource(Op):
    """An op that gives each action's place in a source's list, from 1. It is missing where that lacks the action."""

    source: str

    def run(self, arguments: Arguments) -> Column:
        lists = _list_of_each_request(arguments)
        listed = b"\0".join([found.encoded_ids for found in lists if found.ids])
        list_bounds = np.array([0, *accumulate([len(found.ids) for found in lists])])
        ids = arguments.column(0).encoded_keys()
        return Numbers(places_in_lists(ids, arguments.frame.row_bounds, listed, list_bounds))


@dataclass(frozen=True)
class ScoreInSource(Op):
    """An op that gives the score at each action's rank in a source's list."""

    source: str

    def run(self, arguments: Arguments) -> Column:
        ranks, scores = arguments.floats(0), np.empty(arguments.size)
        for (start, end), found in zip(pairwise(arguments.frame.bounds), _list_of_each_request(arguments), strict=True):
            _scores_at(ranks[start:end], found.scores, scores[start:end])
        return Numbers(scores)


def _list_of_each_request(arguments: Arguments) -> Sequence[Found]:
    lists = arguments.column(1).objects()
    return lists if arguments.step.input_scopes[1] else [lists[0]] * len(arguments.frame.requests)


@kernel
def _scores_at(ranks: Doubles, listed: Doubles, scores: Out[Doubles]) -> None:
    for row, rank in enumerate(ranks):
        scores[row] = listed[int(rank) - 1] if 1 <= rank <= len(listed) else np.nan


class Declaring(Protocol):
    """What a source needs of the graph that it is declared in."""

    action: Node
    action_type: type
    tables: dict[str, Table]

    def add_table(self, table: Table) -> Table:
        """Declare a table of any kind, and return it."""


class CandidateSource(ABC):
    """The base of the sources of candidates."""

    size: int
    """How many candidates it adds to a request."""

    @abstractmethod
    def declare(self, graph: Declaring, name: str) -> SourceNodes:
        """Add the tables that it needs to a graph, and return its nodes."""


class SourceNodes(NamedTuple):
    """The nodes of one source."""

    found: Node
    """Each request's `Found`."""
    score: Node
    """Each action's score."""
    rank: Node
    """Each action's place in the source's list, from 1."""

    @staticmethod
    def of(graph: Declaring, name: str, found: Node, score: Node | None = None) -> SourceNodes:
        """The nodes of a list. By default only the actions in the list have a score."""
        rank = apply(RankInSource(name), graph.action.id, found)
        return SourceNodes(found, apply(ScoreInSource(name), rank, found) if score is None else score, rank)


class DeclaredSource(NamedTuple):
    """One source in a graph."""

    found: Expression
    size: int


class Candidates(NamedTuple):
    """The sources that a graph declares, and the nodes of what they must leave out."""

    sources: Mapping[str, DeclaredSource]
    excluded: Sequence[Expression]
    where: str


class NodesBySource:
    """The result of `graph.candidates`, in which `found.NAME.score` and `found.NAME.rank` are nodes."""

    def __init__(self, nodes: Mapping[str, SourceNodes]) -> None:
        self._nodes = nodes

    def __getitem__(self, name: str) -> SourceNodes:
        if name not in self._nodes:
            raise GraphError(f"{caller()}: there is no source {name!r}; {suggest(name, self._nodes)}")
        return self._nodes[name]

    def __getattr__(self, name: str) -> SourceNodes:
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name]


def declare_candidates(
    graph: Declaring, sources: Mapping[str, CandidateSource], exclude: Node | tuple[Node, ...]
) -> tuple[Candidates, NodesBySource]:
    """Check some sources, and add their tables to a graph."""
    if not 1 <= len(sources) <= _MOST_SOURCES:
        raise GraphError(f"{caller()}: give from 1 to {_MOST_SOURCES} sources, such as best=Popular(event='click')")
    for name, source in sources.items():
        if not isinstance(source, CandidateSource):
            raise GraphError(f"{caller()}: {name} is {brief(source)}; use a source of rankstream.candidates")
        if not (isinstance(source.size, int) and 1 <= source.size <= DEPTH):
            raise GraphError(f"{caller()}: the size of {name} must be from 1 to {DEPTH}")
    try:
        msgspec.convert({"id": "a"}, graph.action_type)
    except msgspec.ValidationError as error:
        raise GraphError(
            f"{caller()}: a source gives an action nothing but its id, as text, and {graph.action_type.__name__} needs "
            f"more ({error}); give its other fields defaults"
        ) from None
    nodes = {name: source.declare(graph, name) for name, source in sources.items()}
    declared = {name: DeclaredSource(expression_of(nodes[name].found), sources[name].size) for name in sources}
    excluded = list(map(expression_of, exclude if isinstance(exclude, tuple | list) else (exclude,)))
    return Candidates(declared, excluded, caller()), NodesBySource(nodes)
