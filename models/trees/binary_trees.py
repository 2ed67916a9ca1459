"""The compiled walk of ordinary binary trees, in which each node has a split of its own.

Each row first gets its bins (`split_tests.py`). In a small tree, it then holds one byte, which is the leaf that it has
reached so far. Splits come parents first, and each moves the rows that are in its leaf and pass its test to a new leaf.
That takes a few vector instructions for a whole block of rows, and no branch. In a larger tree, rows go down the nodes.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rankstream.features.columns.types import Array, Floats, Index
from rankstream.features.kernels import (
    Bytes,
    DoubleMatrix,
    Doubles,
    Hashes,
    IntegerMatrix,
    Integers,
    Out,
    kernel,
    subroutine,
)
from rankstream.models.errors import PackageError
from rankstream.models.trees.bins import bin_numbers
from rankstream.models.trees.row_blocks import BLOCK, move_rows
from rankstream.models.trees.split_tests import Split, SplitTests, Test, bin_category_sets

_MOST_LEAVES = 256
"""The most leaves of a small tree."""
_TREES = 4
"""Small trees are taken this many at a time, which spares most of the writes to the sums."""

Tree = Sequence[Split | float]
"""The nodes of one tree, with the root first. A leaf is its value."""


class BinaryTrees:
    """Some trees, laid out for the kernel. It refuses any that would lead a walk out of its arrays or in a circle.

    `dimensions` gives the part of the prediction that each tree adds to, where that has several.
    """

    def __init__(self, trees: Sequence[Tree], columns: int, dimensions: Sequence[int] = ()) -> None:
        for tree in trees:
            _check(tree)
        self._tests = SplitTests([node for tree in trees for node in tree if isinstance(node, Split)], columns)
        self._dimension_count = max(dimensions, default=0) + 1
        dimensions = dimensions or [0] * len(trees)
        words: list[int] = []
        leaves: list[float] = []
        places = []
        for number in sorted(range(len(trees)), key=dimensions.__getitem__):
            is_small = len(trees[number]) < 2 * _MOST_LEAVES
            own_words, own_leaves = (_moves if is_small else _nodes)(trees[number], self._tests)
            places.append((len(words), len(words) + len(own_words), len(leaves), dimensions[number], is_small))
            words += own_words
            leaves += own_leaves
        self._tables: tuple[Any, ...] = (
            *self._tests.tables,
            np.array(places, np.int64).reshape(-1, 5),
            np.array(words, np.uint64),
            np.array(leaves, float),
        )

    def sums(self, matrix: Array) -> Floats:
        """The sum of each row's leaves, for each dimension. `matrix` has a row for each of the model's columns."""
        sums = np.zeros((self._dimension_count, matrix.shape[1]))
        _score(sums, self._tests.inputs(matrix), *self._tables)
        return sums


def _check(tree: Tree) -> None:
    children = [child for node in tree if isinstance(node, Split) for child in (node.left, node.right)]
    if not tree or len(set(children)) < len(children) or not all(0 < child < len(tree) for child in children):
        raise PackageError("the model is damaged: its nodes do not form trees")


def _word(test: Test) -> int:
    """A test in the upper six bytes of a word: the threshold, the mask, and the start of its column among the bins."""
    return test.threshold << 16 | test.mask << 24 | test.column * BLOCK << 32


def _moves(tree: Tree, tests: SplitTests) -> tuple[list[int], list[float]]:
    """A small tree's words and leaves. The lowest two bytes of a word are the leaves that it moves rows from and to."""
    words, leaves, waiting = [], [0.0], [(tree[0], 0)]
    for node, leaf in waiting:
        if isinstance(node, Split):
            words.append(_word(tests.of(node)) | len(leaves) << 8 | leaf)
            waiting += [(tree[node.left], leaf), (tree[node.right], len(leaves))]
            leaves.append(0.0)
        else:
            leaves[leaf] = node
    return words, leaves


def _nodes(tree: Tree, tests: SplitTests) -> tuple[list[int], list[float]]:
    """A large tree's words and values. Each node has its test and its two children, and a leaf is its own child."""
    words = []
    for place, node in enumerate(tree):
        words += [_word(tests.of(node)), node.left, node.right] if isinstance(node, Split) else [0, place, place]
    return words, [0.0 if isinstance(node, Split) else node for node in tree]


@kernel
def _score(
    sums: Out[DoubleMatrix], inputs: DoubleMatrix, number_columns: IntegerMatrix, borders: Doubles,
    category_columns: IntegerMatrix, codes: Integers, answers: Bytes,
    trees: IntegerMatrix, words: Hashes, leaves: Doubles,
) -> None:  # fmt: skip
    """A row of `trees` has the span of its words, the start of its leaves, its dimension, and whether it is small.

    Each row's leaves are added in the order of the trees, as the libraries add them, so the sums are the same.
    """
    bins = np.zeros((len(number_columns) + category_columns[:, 4].sum() + 1) * BLOCK, np.uint8)
    reached, places = np.zeros(_TREES * BLOCK, np.uint8), np.zeros(BLOCK, np.uint64)
    for start in range(0, sums.shape[1], BLOCK):
        size, tree = min(BLOCK, sums.shape[1] - start), 0
        bin_numbers(inputs, start, size, number_columns, borders, bins)
        bin_category_sets(inputs, start, size, category_columns, codes, answers, len(number_columns), bins)
        while tree < len(trees):
            totals = sums[trees[tree, 3], start : start + size]
            together = tree + _TREES <= len(trees) and trees[tree + _TREES - 1, 3] == trees[tree, 3]
            for other in range(_TREES if together else 0):
                together &= trees[tree + other, 4] == 1
            if together:
                for other in range(_TREES):
                    move_rows(bins, words, trees[tree + other, 0], trees[tree + other, 1], reached, other * BLOCK)
                _add_together(reached, trees, tree, leaves, totals)
            elif trees[tree, 4]:
                move_rows(bins, words, trees[tree, 0], trees[tree, 1], reached, 0)
                _add_leaves(reached, leaves[trees[tree, 2] :], totals)
            else:
                _descend(bins, words[trees[tree, 0] :], size, places)
                _add_leaves(places, leaves[trees[tree, 2] :], totals)
            tree += _TREES if together else 1


@subroutine
def _add_leaves(reached: Array, leaves: Floats, totals: Floats) -> None:
    for row in range(len(totals)):
        totals[row] += leaves[reached[row]]


@subroutine
def _add_together(reached: Array, trees: Index, tree: int, leaves: Floats, totals: Floats) -> None:
    starts = (
        np.uint64(trees[tree, 2]),
        np.uint64(trees[tree + 1, 2]),
        np.uint64(trees[tree + 2, 2]),
        np.uint64(trees[tree + 3, 2]),
    )
    for row in range(len(totals)):
        total = totals[row]
        for other in range(_TREES):
            total += leaves[starts[other] + reached[np.uint64(other * BLOCK + row)]]
        totals[row] = total


@subroutine
def _descend(bins: Array, nodes: Array, size: int, places: Array) -> None:
    """All the rows go down a level at a time, so that none waits for another."""
    for row in range(size):
        places[row] = 0
    has_moved = True
    while has_moved:
        has_moved = False
        for row in range(size):
            node = np.uint64(3) * places[row]
            word = nodes[node]
            bin_ = bins[(word >> np.uint64(32)) + np.uint64(row)] & np.uint8(word >> np.uint64(24))
            child = nodes[node + np.uint64(1) + np.uint64(bin_ > np.uint8(word >> np.uint64(16)))]
            has_moved |= child != places[row]
            places[row] = child
