"""Built-in arithmetic: over a history, between two values, and within a request."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from rankstream.features.columns.frame import Arguments
from rankstream.features.columns.layouts import Block, Column, Lists, Numbers, Rows, Vectors
from rankstream.features.columns.sorting import descending_order
from rankstream.features.columns.types import FLOAT, DataType, Index
from rankstream.features.errors import GraphError
from rankstream.features.graph.nodes import Node, Op, RequestWide, apply, require
from rankstream.features.kernels import DoubleMatrix, Doubles, Flags, IntegerMatrix, Integers, Out, SingleMatrix, kernel

_AGGREGATES = ("length", "total", "mean", "minimum", "maximum")
_SINGLE_PARTS = {name: np.array([(0, 0, kind)]) for kind, name in enumerate(_AGGREGATES)}
_NO_NUMBERS, _FIRST = np.empty(0), np.zeros(1, np.intp)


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

    is_costly = True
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
        lists = arguments.lists(0)
        if arguments.step.type.kind == "embedding":
            vectors = lists.items.vectors(arguments.step.type.size)
            _mean_vectors(vectors, lists.bounds, means := np.empty((len(lists.absent), vectors.shape[1]), np.float32))
            return Vectors(means)
        items = _NO_NUMBERS if self.name == "length" else lists.items.floats()
        result, parts = np.empty(arguments.size), _SINGLE_PARTS[self.name]
        _reduce(items[:, None], _FIRST, parts, np.arange(len(items)), lists.bounds, lists.absent, result)
        return Numbers(result)


@dataclass(frozen=True)
class AggregateBlock(Op):
    """An op that reduces float columns of lists of rows, straight from their table."""

    parts: tuple[tuple[int, str | None, str], ...]
    """For each result, the number of its lists in their stack, its column if it reads one, and its aggregate."""

    @cached_property
    def _columns(self) -> tuple[str, ...]:
        return tuple({column: None for _, column, _ in self.parts if column})

    @cached_property
    def _numbered(self) -> Index:
        places = {column: place for place, column in enumerate(self._columns)}
        return np.array(
            [(lists, places.get(column or "", 0), _AGGREGATES.index(name)) for lists, column, name in self.parts]
        )

    def run(self, arguments: Arguments) -> Column:
        lists, result = arguments.column(0), np.empty(len(self.parts) * arguments.size)
        assert isinstance(lists, Lists)
        rows = lists.items
        assert isinstance(rows, Rows)
        cells, places = rows.store.numbers(self._columns) if self._columns else (_NO_NUMBERS[:, None], _FIRST)
        _reduce(cells, places, self._numbered, rows.ids, lists.bounds, lists.absent, result)
        return Block(result, len(self.parts))


@kernel
def _reduce(
    cells: DoubleMatrix, places: Integers, parts: IntegerMatrix,
    ids: Integers, bounds: Integers, absent: Flags, result: Out[Doubles],
) -> None:  # fmt: skip
    """Each of `parts` is an `AggregateBlock`'s, in numbers. It reduces one column of `cells`, without the NaNs."""
    size = len(result) // len(parts)
    for part in range(len(parts)):
        for row in range(size):
            at, kind, count, total, least, most = parts[part, 0] * size + row, parts[part, 2], 0, 0.0, np.inf, -np.inf
            for item in range(bounds[at], bounds[at + 1] if kind else 0):
                value = cells[ids[item], places[parts[part, 1]]]
                if not np.isnan(value):
                    count, total, least, most = count + 1, total + value, min(least, value), max(most, value)
            values = (np.float64(bounds[at + 1] - bounds[at]), total, total / count, least, most)
            result[part * size + row] = np.nan if absent[at] or (kind > 1 and not count) else values[kind]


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
