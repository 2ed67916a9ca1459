"""The source that takes its candidates from a list."""

from dataclasses import KW_ONLY, dataclass

import numpy as np

from rankstream.features.columns.frame import Arguments
from rankstream.features.columns.layouts import Column, Objects
from rankstream.features.columns.types import ANY, DataType
from rankstream.features.columns.values import to_floats, to_texts
from rankstream.features.errors import BadValue
from rankstream.features.graph.candidates import DEPTH, CandidateSource, Declaring, Found, SourceNodes
from rankstream.features.graph.nodes import Node, Op, apply, require


@dataclass(frozen=True, eq=False)
class Listed(CandidateSource):
    """A source whose candidates are a list of ids, from a table, the request or a function.

    An action's rank is its place in the list, in which a `None` takes a place too. Its score is the number at that
    place in `scores`, or else 1 over its rank.

    >>> candidates(again=Listed(graph.shared.seen))
    ['a', 'b']
    """

    ids: Node
    scores: Node | None = None
    _: KW_ONLY
    size: int = 100

    def declare(self, graph: Declaring, name: str) -> SourceNodes:
        lists = [self.ids] if self.scores is None else [self.ids, self.scores]
        return SourceNodes.of(graph, name, apply(_AsFound(), *lists))


@dataclass(frozen=True)
class _AsFound(Op):
    def result_type(self, *inputs: DataType) -> DataType:
        for given in inputs:
            require("Listed", given, ("list",), "lists")
        return ANY

    def run(self, arguments: Arguments) -> Column:
        id_lists = arguments.lists(0).objects()
        score_lists = arguments.lists(1).objects() if len(arguments.types) > 1 else [None] * len(id_lists)
        return Objects(list(map(_found, id_lists, score_lists)))


def _found(ids: tuple[object, ...] | None, scores: tuple[object, ...] | None) -> Found:
    ids = ids or ()
    if scores is not None and len(scores) != len(ids):
        raise BadValue(scores, f"a score for each of {len(ids)} ids")
    listed = to_texts(ids[:DEPTH])
    listed_scores = 1 / np.arange(1.0, len(listed) + 1) if scores is None else to_floats(scores[:DEPTH])
    return Found(listed, listed_scores, lambda count: to_texts(ids[:count]))
