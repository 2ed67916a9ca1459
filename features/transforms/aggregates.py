"""Built-in arithmetic: over a history, between two values, and within a request."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from rankstream.features.columns.frame import Arguments
from rankstream.features.columns.layouts import Column, Lists, Numbers, Vectors
from rankstream.features.columns.types import FLOAT, Array, DataType, Floats
from rankstream.features.graph.functions import PerRequestCall
from rankstream.features.graph.nodes import Node, Op, apply, require


def length(values: Node) -> Node:
    """How many items a list has. Missing only when the list is.

    >>> values(length(graph.shared.seen))
    [4.0, 4.0]
    """
    return apply(Aggregate("length"), values)


def total(values: Node) -> Node:
    """The sum of a list's numbers: 0 for an empty list.

    >>> values(total(seen.price))
    [16.0, 16.0]
    """
    return apply(Aggregate("total"), values)


def mean(values: Node) -> Node:
    """The mean of a list's numbers, or of its embeddings. Missing for an empty list.

    >>> values(mean(seen.price))
    [4.0, 4.0]
    """
    return apply(Aggregate("mean"), values)


def minimum(values: Node) -> Node:
    """The least of a list's numbers. Missing for an empty list.

    >>> values(minimum(seen.price))
    [2.0, 2.0]
    """
    return apply(Aggregate("minimum"), values)


def maximum(values: Node) -> Node:
    """The greatest of a list's numbers. Missing for an empty list.

    >>> values(maximum(seen.price))
    [6.0, 6.0]
    """
    return apply(Aggregate("maximum"), values)


def rank_in_request(values: Node, *, descending: bool = True) -> Node:
    """The rank of each action's value in its request, from 1 for the highest. Ties share the better rank.

    >>> values(rank_in_request(film.price))
    [2.0, 1.0]
    """
    return apply(PerRequestCall(_rank, "rank_in_request"), values, descending)


def normalised_in_request(values: Node, *, method: Literal["minmax", "zscore"] = "minmax") -> Node:
    """The value scaled to 0..1, or to a standard score, among the request's actions. It is 0 where all are equal.

    >>> values(normalised_in_request(film.price, method="zscore"))
    [-1.0, 1.0]
    """
    return apply(PerRequestCall({"minmax": _minmax, "zscore": _zscore}[method], "normalised"), values)


@dataclass(frozen=True)
class Aggregate(Op):
    """An op that reduces each list to one value."""

    name: Literal["length", "total", "mean", "minimum", "maximum"]

    def result_type(self, *inputs: DataType) -> DataType:
        (given,) = inputs
        require(self.name, given, ("list",), "a list")
        if self.name == "mean" and given.item and given.item.kind == "embedding":
            return given.item
        if self.name != "length" and given.item:
            require(self.name, given.item, ("float", "int"), "a list of numbers")
        return FLOAT

    def run(self, arguments: Arguments) -> Column:
        lists = arguments.column(0).lists()
        if arguments.step.type.kind == "embedding":
            lists = lists.present()
            sums = _reduce(np.add, lists, lists.items.vectors(arguments.step.type.size))
            return Vectors((sums / lists.lengths[:, None]).astype(np.float32))
        if self.name == "length":
            result = lists.lengths.astype(np.float64)
        else:
            if not isinstance(lists.items, Numbers):
                lists = lists.with_items(Numbers(lists.items.floats()))
            lists = lists.present()
            if self.name in ("minimum", "maximum"):
                result = _reduce(getattr(np, self.name), lists, lists.items.floats())
            else:
                result = np.bincount(lists.owner, lists.items.floats(), len(lists.lengths)).astype(np.float64)
                if self.name == "mean":
                    result /= lists.lengths
        result[lists.absent] = np.nan
        return Numbers(result)


def _reduce(function: np.ufunc, lists: Lists, items: Array) -> Floats:
    """`function` over each list's items, NaN for an empty list."""
    result = np.full((len(lists.lengths), *items.shape[1:]), np.nan)
    filled = lists.lengths.nonzero()[0]
    if len(filled):
        starts = lists.lengths.cumsum() - lists.lengths
        result[filled] = function.reduceat(items, starts[filled], dtype=np.float64)
    return result


def _rank(values: Floats, descending: bool) -> Floats:
    keys = np.atleast_1d(-values if descending else values)
    ranks = np.where(np.isnan(keys), np.nan, 1 + np.sort(keys).searchsorted(keys))
    return ranks.reshape(np.shape(values))


def _minmax(values: Floats) -> Floats:
    known = np.extract(np.isfinite(values), values)
    if not len(known) or known.min() == known.max():
        return values * 0
    return (values - known.min()) / (known.max() - known.min())  # type: ignore[no-any-return]


def _zscore(values: Floats) -> Floats:
    known = np.extract(np.isfinite(values), values)
    if not len(known) or known.min() == known.max():
        return values * 0
    return (values - known.mean()) / known.std()  # type: ignore[no-any-return]
