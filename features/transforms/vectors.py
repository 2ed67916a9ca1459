"""Built-ins on embeddings."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from rankstream.features.columns.frame import Arguments
from rankstream.features.columns.layouts import Column, Numbers, Vectors
from rankstream.features.columns.types import FLOAT, Array, DataType, Floats
from rankstream.features.errors import BadValue, GraphError
from rankstream.features.graph.nodes import Node, Op, apply, caller, require
from rankstream.features.transforms.arithmetic import divided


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
    if how not in ("max", "mean", "last"):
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


def _dot(left: Array, right: Array) -> Floats:
    # In double precision, so that the result is the same on every processor within the goldens' tolerance.
    return np.einsum("ij,ij->i", left, right, dtype=np.float64)  # type: ignore[no-any-return]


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
        norms = [arguments.aligned(i, np.sqrt(_dot(side, side))) for i, side in enumerate((left, right))]
        dots = _dot(arguments.aligned(0, left), arguments.aligned(1, right))
        return Numbers(divided(dots, norms[0] * norms[1]))


@dataclass(frozen=True)
class _HistoryCosine(Op):
    how: str

    def result_type(self, *inputs: DataType) -> DataType:
        _require_vectors("similarity_to_history", (inputs[0], inputs[1].item or inputs[1]))
        require("similarity_to_history", inputs[1], ("list",), "a list of vectors as its history")
        return FLOAT

    def run(self, arguments: Arguments) -> Column:
        lists, result = arguments.column(1).lists(), np.full(arguments.size, np.nan)
        vectors, past = arguments.aligned(0, arguments.column(0).vectors()), lists.items.vectors()
        if not _comparable(vectors, past):
            return Numbers(result)
        vectors, past = (side / np.sqrt(_dot(side, side))[:, None] for side in (vectors, past))
        # The rows that share a history are together, so each history is one product of matrices.
        owners = arguments.aligned(1, np.arange(len(lists.lengths)))
        rows, ends = owners.searchsorted(np.arange(len(lists.lengths) + 1)), lists.lengths.cumsum()
        for number in lists.lengths.nonzero()[0].tolist():
            history = past[ends[number] - lists.lengths[number] : ends[number]]
            if len(history := history[np.isfinite(history).all(axis=1)]):
                mine = slice(rows[number], rows[number + 1])
                history = {"mean": history.mean(axis=0)[None], "last": history[-1:]}.get(self.how, history)
                for start in range(0, len(history), 1000):
                    result[mine] = np.fmax(result[mine], (vectors[mine] @ history[start : start + 1000].T).max(axis=1))
        return Numbers(result)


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
        whole = np.hstack(parts)
        whole[np.logical_or.reduce(list(map(_absent, parts)))] = np.nan
        return Vectors(whole)


@dataclass(frozen=True)
class _Normalise(Op):
    def result_type(self, *inputs: DataType) -> DataType:
        _require_vectors("l2_normalised", inputs)
        return DataType("embedding", size=inputs[0].size)

    def run(self, arguments: Arguments) -> Column:
        given = arguments.column(0).vectors(arguments.types[0].size)
        matrix = np.where(np.isnan(given) & ~_absent(given)[:, None], 0, given)
        return Vectors((matrix / (np.sqrt(_dot(matrix, matrix))[:, None] + 1e-9)).astype(np.float32))
