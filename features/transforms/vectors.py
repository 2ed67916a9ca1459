"""Built-ins on embeddings."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from rankstream.features.columns.frame import Arguments
from rankstream.features.columns.layouts import Column, Numbers, Vectors
from rankstream.features.columns.types import FLOAT, Array, DataType
from rankstream.features.errors import BadValue, GraphError
from rankstream.features.graph.nodes import Node, Op, apply, caller, require
from rankstream.features.kernels import Doubles, Integers, Out, SingleMatrix, kernel, summing_subroutine

_HOWS = ("max", "mean", "last")


def cosine_similarity(left: Node, right: Node) -> Node:
    """The cosine of the angle between two vectors. It is missing when either is missing or all zeros.

    >>> values(cosine_similarity(film.vector, films["a"].vector))
    [1.0, 0.0]
    """
    return apply(_Cosine(), left, right)


def similarity_to_history(vector: Node, history: Node, *, how: Literal["max", "mean", "last"] = "max") -> Node:
    """The greatest, the mean or the last of the vector's cosines with a list of vectors. Missing for an empty list.

    >>> values(similarity_to_history(film.vector, seen.vector, how="last"))
    [0.0, 1.0]
    """
    if how not in _HOWS:
        raise GraphError(f"{caller()}: how is 'max', 'mean' or 'last', not {how!r}")
    return apply(_HistoryCosine(how), vector, history)


def concatenate(*vectors: Node) -> Node:
    """One vector of these, end to end. It is missing when any of them is.

    >>> values(concatenate(film.vector, film.vector))
    [[1.0, 0.0, 1.0, 0.0], [0.0, 2.0, 0.0, 2.0]]
    """
    return apply(_Concatenate(), *vectors)


def l2_normalised(vector: Node) -> Node:
    """The vector divided by its length plus 1e-9, after any NaN in it is made 0. A missing vector stays missing.

    >>> values(l2_normalised(film.vector))
    [[1.0, 0.0], [0.0, 1.0]]
    """
    return apply(_Normalise(), vector)


def _require_vectors(name: str, inputs: tuple[DataType, ...]) -> None:
    for given in inputs:
        require(name, given, ("embedding", "list"), "vectors")


def _absent(matrix: Array) -> Array:
    return np.isnan(matrix).all(axis=1)  # type: ignore[return-value]


def _comparable(left: Array, right: Array) -> bool:
    if left.size and right.size and left.shape[1] != right.shape[1]:
        raise BadValue((left.shape[1], right.shape[1]), "vectors of one size")
    return bool(left.size and right.size)


@dataclass(frozen=True)
class _Cosine(Op):
    def result_type(self, *inputs: DataType) -> DataType:
        _require_vectors("cosine_similarity", inputs)
        return FLOAT

    def run(self, arguments: Arguments) -> Column:
        left, right = (arguments.column(i).vectors() for i in (0, 1))
        if not _comparable(left, right):
            return Numbers(np.full(arguments.size, np.nan))
        bounds, result = np.arange(len(right) + 1), np.empty(arguments.size)
        _cosines(left, arguments.rows_of(0), right, bounds, arguments.rows_of(1), 0, result)
        return Numbers(result)


@dataclass(frozen=True)
class _HistoryCosine(Op):
    how: str

    def result_type(self, *inputs: DataType) -> DataType:
        _require_vectors("similarity_to_history", (inputs[0], inputs[1].item or inputs[1]))
        require("similarity_to_history", inputs[1], ("list",), "a list of vectors as its history")
        return FLOAT

    def run(self, arguments: Arguments) -> Column:
        lists, result = arguments.column(1).lists(), np.full(arguments.size, np.nan)
        vectors, past, how = arguments.column(0).vectors(), lists.items.vectors(), _HOWS.index(self.how)
        if _comparable(vectors, past):
            _cosines(vectors, arguments.rows_of(0), past, lists.bounds, arguments.rows_of(1), how, result)
        return Numbers(result)


@kernel
def _cosines(
    vectors: SingleMatrix,
    rows: Integers,
    past: SingleMatrix,
    bounds: Integers,
    lists: Integers,
    how: int,
    result: Out[Doubles],
) -> None:
    """For each row, the cosines of one of `vectors` with one list of `past` ones, combined as `_HOWS[how]` says."""
    lengths, unit_sum, summed = np.empty(len(past)), np.empty(past.shape[1]), -1
    for item in range(len(past)):
        lengths[item] = np.sqrt(_dot(past[item], past[item]))
    count = start = end = last = 0
    for row in range(len(result)):
        if summed != lists[row]:
            count, summed, unit_sum[:], start, end = 0, lists[row], 0, bounds[lists[row]], bounds[lists[row] + 1]
            for item in range(start, end):
                if 0 < lengths[item] < np.inf:
                    count, last = count + 1, item
                    for at in range(len(unit_sum) if how == 1 else 0):
                        unit_sum[at] += past[item, at] / lengths[item]
            if how == 2 or not count:
                start, end = (last, last + 1) if count else (0, 0)
        vector, best = vectors[rows[row]], np.nan
        if how == 1:  # The mean of the cosines is one product with the mean of the unit vectors.
            best = _dot(vector, unit_sum) / count
        for item in range(start, start if how == 1 else end):
            if 0 < lengths[item] < np.inf:
                best = np.fmax(best, _dot(vector, past[item]) / lengths[item])
        result[row] = best / np.sqrt(_dot(vector, vector))


@summing_subroutine
def _dot(left: Array, right: Array) -> float:
    """In double precision, so that the result is the same on every processor within the goldens' tolerance."""
    total = 0.0
    for at in range(len(left)):
        total += np.float64(left[at]) * right[at]
    return total


@dataclass(frozen=True)
class _Concatenate(Op):
    def result_type(self, *inputs: DataType) -> DataType:
        _require_vectors("concatenate", inputs)
        sizes = [given.size or 0 for given in inputs]
        if not sizes:
            raise GraphError("concatenate takes at least one vector")
        return DataType("embedding", size=sum(sizes) if all(sizes) else None)

    def run(self, arguments: Arguments) -> Column:
        parts = [arguments.aligned(i, arguments.column(i).vectors(kind.size)) for i, kind in enumerate(arguments.types)]
        whole = np.ascontiguousarray(np.hstack(parts))
        whole[np.logical_or.reduce(list(map(_absent, parts)))] = np.nan
        return Vectors(whole)


@dataclass(frozen=True)
class _Normalise(Op):
    def result_type(self, *inputs: DataType) -> DataType:
        _require_vectors("l2_normalised", inputs)
        return DataType("embedding", size=inputs[0].size)

    def run(self, arguments: Arguments) -> Column:
        given = arguments.column(0).vectors(arguments.types[0].size)
        _scale_to_unit_length(given, matrix := np.empty(given.shape, np.float32))
        return Vectors(matrix)


@kernel
def _scale_to_unit_length(vectors: SingleMatrix, result: Out[SingleMatrix]) -> None:
    for row in range(len(vectors)):
        known = 0
        for at in range(vectors.shape[1]):
            known += not np.isnan(vectors[row, at])
            result[row, at] = 0 if np.isnan(vectors[row, at]) else vectors[row, at]
        length = np.sqrt(_dot(result[row], result[row])) + 1e-9 if known else np.nan
        for at in range(vectors.shape[1]):
            result[row, at] /= length
