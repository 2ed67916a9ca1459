"""Built-in arithmetic: over a history, between two values, and within a request."""

from dataclasses import dataclass
from functools import cache
from typing import Literal

import numpy as np

from rankstream.features.columns.frame import Arguments
from rankstream.features.columns.layouts import Block, Column, Lists, Numbers, Rows, Vectors
from rankstream.features.columns.sorting import descending_order
from rankstream.features.columns.types import FLOAT, DataType, Floats, Index
from rankstream.features.errors import GraphError
from rankstream.features.graph.nodes import Node, Op, RequestWide, apply, require
from rankstream.features.kernels import DoubleMatrix, Doubles, Flags, Integers, Out, SingleMatrix, kernel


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
    return apply(WithinRequest("rank" if descending else "rank from the lowest"), values)


def normalised_in_request(values: Node, *, method: Literal["minmax", "zscore"] = "minmax") -> Node:
    """The value scaled to 0..1, or to a standard score, among the request's actions. It is 0 where all are equal.

    >>> values(normalised_in_request(film.price, method="zscore"))
    [-1.0, 1.0]
    """
    return apply(WithinRequest(method), values)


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
            vectors = lists.items.vectors(arguments.step.type.size)
            _mean_vectors(vectors, lists.bounds, means := np.empty((len(lists.absent), vectors.shape[1]), np.float32))
            return Vectors(means)
        if self.name == "length":
            _count_items(lists.bounds, lists.absent, result := np.empty(len(lists.absent)))
            return Numbers(result)
        items = lists.items.floats()
        return Numbers(_reduced(items[:, None], np.zeros(1, np.intp), (self.name,), np.arange(len(items)), lists))


@dataclass(frozen=True)
class AggregateBlock(Op):
    """An op that reduces several float columns of one list of rows, straight from their table."""

    columns: tuple[str, ...]
    names: tuple[str, ...]
    """The aggregate of each column."""

    def run(self, arguments: Arguments) -> Column:
        lists = arguments.column(0).lists()
        rows = lists.items
        assert isinstance(rows, Rows)
        return Block(_reduced(*rows.store.numbers(self.columns), self.names, rows.ids, lists), len(self.names))


def _reduced(cells: Floats, places: Index, names: tuple[str, ...], ids: Index, lists: Lists) -> Floats:
    result = np.empty(len(names) * len(lists.absent))
    _reduce(cells, places, _numbered(names), ids, lists.bounds, lists.absent, result)
    return result


@cache
def _numbered(names: tuple[str, ...]) -> Index:
    return np.array([("total", "mean", "minimum", "maximum").index(name) for name in names])


@kernel
def _count_items(bounds: Integers, absent: Flags, result: Out[Doubles]) -> None:
    for row in range(len(absent)):
        result[row] = np.nan if absent[row] else bounds[row + 1] - bounds[row]


@kernel
def _reduce(
    cells: DoubleMatrix,
    places: Integers,
    kinds: Integers,
    ids: Integers,
    bounds: Integers,
    absent: Flags,
    result: Out[Doubles],
) -> None:
    """For each of `places`, one aggregate of that column of `cells` over each list of `ids`, without the NaNs."""
    for column in range(len(places)):
        for row in range(len(absent)):
            count, total, least, most = 0, 0.0, np.inf, -np.inf
            for item in range(bounds[row], bounds[row + 1]):
                value = cells[ids[item], places[column]]
                if not np.isnan(value):
                    count, total, least, most = count + 1, total + value, min(least, value), max(most, value)
            is_missing = absent[row] or (kinds[column] and not count)
            result[column * len(absent) + row] = (
                np.nan if is_missing else (total, total / count, least, most)[kinds[column]]
            )


@kernel
def _mean_vectors(vectors: SingleMatrix, bounds: Integers, means: Out[SingleMatrix]) -> None:
    """The mean of each list's complete vectors, which is NaN where it has none."""
    size = vectors.shape[1]
    for row in range(len(means)):
        count, sums = 0, np.zeros(size)
        for item in range(bounds[row], bounds[row + 1]):
            vector, finite = vectors[item], 0
            for at in range(size):
                finite += abs(vector[at]) < np.inf
            count += finite == size
            for at in range(size if finite == size else 0):
                sums[at] += vector[at]
        for at in range(size):
            means[row, at] = sums[at] / count


@dataclass(frozen=True)
class WithinRequest(RequestWide):
    """An op that sets each action's number against those of the other actions of its request."""

    method: Literal["rank", "rank from the lowest", "minmax", "zscore"]

    def result_type(self, *inputs: DataType) -> DataType:
        if self.method not in ("rank", "rank from the lowest", "minmax", "zscore"):
            raise GraphError(f"method is 'minmax' or 'zscore', not {self.method!r}")
        require(self.method, inputs[0], ("float", "int"), "a number")
        return FLOAT

    def run(self, arguments: Arguments) -> Column:
        values, bounds, result = arguments.floats(0), arguments.frame.layer_bounds(), np.empty(arguments.size)
        if self.method in ("minmax", "zscore"):
            _normalise(values, bounds, self.method == "zscore", result)
        else:
            values = values if self.method == "rank" else -values
            _rank(values, descending_order(values, bounds), bounds, result)
        return Numbers(result)


@kernel
def _rank(values: Doubles, order: Integers, bounds: Integers, ranks: Out[Doubles]) -> None:
    for span in range(len(bounds) - 1):
        rank, before = 0, np.nan
        for place in range(bounds[span + 1] - bounds[span]):
            row = bounds[span] + order[bounds[span] + place]
            rank, before = rank if values[row] == before else place + 1, values[row]
            ranks[row] = np.nan if np.isnan(before) else rank


@kernel
def _normalise(values: Doubles, bounds: Integers, is_standard: bool, result: Out[Doubles]) -> None:
    for span in range(len(bounds) - 1):
        rows, count, total, squares, least, most = range(bounds[span], bounds[span + 1]), 0, 0.0, 0.0, np.inf, -np.inf
        for row in rows:
            value = values[row]
            if np.isfinite(value):
                count, total, least, most = count + 1, total + value, min(least, value), max(most, value)
        for row in rows:
            squares += (values[row] - total / count) ** 2 if np.isfinite(values[row]) else 0
        centre, scale = (total / count, np.sqrt(squares / count)) if is_standard else (least, most - least)
        for row in rows:
            result[row] = (values[row] - centre) / scale if least < most else values[row] * 0
