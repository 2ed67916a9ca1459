"""The compiled walk of ordinary binary trees, in which each node has a split of its own."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rankstream.features.columns.types import Array, Floats
from rankstream.features.kernels import DoubleMatrix, Doubles, Flags, IntegerMatrix, Integers, Out, kernel
from rankstream.models.errors import PackageError

_ROWS_AT_ONCE = 256
_ZERO = float(np.float32(1e-35))
"""LightGBM takes a number for zero up to this size."""


class Split(NamedTuple):
    """An inner node. A row goes left if its value is at most `threshold`, or else if it is among the `categories`."""

    column: int
    left: int
    right: int
    """The places of its children in their tree."""
    threshold: float = 0.0
    missing: float = -np.inf
    """The value that a missing one counts as."""
    zero_is_missing: bool = False
    categories: Sequence[int] | None = None


Tree = Sequence[Split | float]
"""The nodes of one tree, with the root first. A leaf is its value."""


class BinaryTrees:
    """Some trees, laid out for the kernel. It refuses any that would lead a walk out of its arrays or in a circle."""

    def __init__(self, trees: Sequence[Tree], columns: int) -> None:
        inputs: dict[tuple[int, float, bool], int] = {}
        nodes, thresholds, values, roots, members = list[tuple[int, ...]](), [], [], [], list[bool]()
        for tree in trees:
            roots.append(start := len(nodes))
            children = [child for node in tree if isinstance(node, Split) for child in (node.left, node.right)]
            if not tree or len(set(children)) < len(children) or not all(0 < child < len(tree) for child in children):
                raise PackageError("the model is damaged: its nodes do not form trees")
            for node in tree:
                values.append(0.0 if isinstance(node, Split) else node)
                thresholds.append(node.threshold if isinstance(node, Split) else 0.0)
                if not isinstance(node, Split):
                    nodes.append((-1, 0, 0, 0, 0))
                    continue
                if not 0 <= node.column < columns or not all(0 <= code < 2**24 for code in node.categories or ()):
                    raise PackageError("the model is damaged: a split names no column, or no category")
                given = inputs.setdefault((node.column, node.missing, node.zero_is_missing), len(inputs))
                size = 0 if node.categories is None else max(node.categories, default=0) + 1
                nodes.append((given, start + node.left, start + node.right, len(members), size))
                members += np.isin(np.arange(size), node.categories or ()).tolist() if size else ()
        self._columns = columns
        self._inputs = np.array(list(inputs), np.float64).reshape(-1, 3)
        self._nodes, self._roots = np.array(nodes, np.int64).reshape(-1, 5), np.array(roots, np.int64)
        self._thresholds, self._values = np.array(thresholds, np.float64), np.array(values, np.float64)
        self._members = np.array(members, bool)

    def sums(self, matrix: Array) -> Floats:
        """The sum of each row's leaves. `matrix` has a row for each of the model's columns."""
        assert matrix.shape[0] == self._columns
        sums = np.zeros(matrix.shape[1])
        given = np.ascontiguousarray(matrix, np.float64)
        _walk(given, self._inputs, self._nodes, self._thresholds, self._values, self._members, self._roots, sums)
        return sums


@kernel
def _walk(
    matrix: DoubleMatrix, inputs: DoubleMatrix, nodes: IntegerMatrix, thresholds: Doubles, values: Doubles,
    members: Flags, roots: Integers, sums: Out[Doubles],
) -> None:  # fmt: skip
    """All rows go down a tree together, a level at a time, so that no branch depends on a comparison.

    A node has its input, its two children, and the start and the size of its categories among `members`.
    """
    filled = np.empty((len(inputs), _ROWS_AT_ONCE))
    rows, places = np.empty(_ROWS_AT_ONCE, np.uint64), np.empty(_ROWS_AT_ONCE, np.uint64)
    for first in range(0, len(sums), _ROWS_AT_ONCE):
        size, totals = min(_ROWS_AT_ONCE, len(sums) - first), sums[first:]
        for given in range(len(inputs)):
            source, missing, has_no_zero = matrix[int(inputs[given, 0]), first:], inputs[given, 1], inputs[given, 2] > 0
            for row in range(size):
                value = source[row]
                filled[given, row] = missing if np.isnan(value) or (has_no_zero and abs(value) <= _ZERO) else value
        for root in roots:
            count = size if nodes[root, 0] >= 0 else 0
            for row in range(size):
                rows[row], places[row] = row, root
                totals[row] += values[root]
            while count:
                kept = np.uint64(0)
                for at in range(count):
                    place, active = places[at], rows[at]
                    value = filled[np.uint64(nodes[place, 0]), active]
                    goes_right = value > thresholds[place]
                    if nodes[place, 4]:
                        goes_right = not (0 <= value < nodes[place, 4] and members[nodes[place, 3] + int(value)])
                    child = np.uint64(nodes[place, np.uint64(1 + goes_right)])
                    totals[active] += values[child]
                    rows[kept], places[kept] = active, child
                    kept += np.uint64(nodes[child, 0] >= 0)
                count = int(kept)
