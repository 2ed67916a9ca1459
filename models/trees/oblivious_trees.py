"""The compiled walk of oblivious trees, in which every node of one level has the same split.

Each row first gets a byte, its bin, for each column that the trees read. A split holds where its column's bin is above
its threshold, and a tree's splits are the bits of its leaf's number.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rankstream.features.columns.layouts import concatenated
from rankstream.features.columns.types import Array, Floats, Index
from rankstream.features.kernels import (
    ByteMatrix,
    Bytes,
    DoubleMatrix,
    Hashes,
    IntegerMatrix,
    Integers,
    Out,
    SingleMatrix,
    Singles,
    allocating_subroutine,
    kernel,
)
from rankstream.models.trees.bins import (
    EMPTY,
    Combination,
    NumberColumn,
    bin_categories,
    bin_numbers,
    bin_one_hots,
    category_tables,
    number_tables,
)
from rankstream.models.trees.row_blocks import BLOCK, set_bits

MOST_LEVELS = 16

_TREES = 8
"""Trees of one depth are taken this many at a time, which spares most of the writes to the sums."""


class Ensemble(NamedTuple):
    """Oblivious trees. The columns are numbered in order: numbers, one-hot values, combinations, and `given` others."""

    numbers: Sequence[NumberColumn]
    one_hots: Sequence[tuple[int, int]]
    """A category and a hash each. The bin is 1 where the category has that hash."""
    combinations: Sequence[Combination]
    given: int
    depths: Index
    splits: Index
    """The column and the threshold of each level of each tree in turn."""
    leaves: Floats
    """A row for each dimension of the prediction, with the leaves of each tree in turn."""


class TreeWalk:
    """An ensemble in the form that the kernels read. It raises `ValueError` for one that would lead them astray."""

    def __init__(self, ensemble: Ensemble, numbers: int, categories: int) -> None:
        first_combined = len(ensemble.numbers) + len(ensemble.one_hots)
        first_given = first_combined + sum(combination.bins.shape[1] for combination in ensemble.combinations)
        self._shape = numbers, categories, ensemble.given
        _check(ensemble, numbers, categories, first_combined, first_given + ensemble.given)
        self._dimensions = len(ensemble.leaves)
        self._tables: tuple[Any, ...] = (
            first_given,
            *number_tables(ensemble.numbers),
            np.array(ensemble.one_hots, np.intp).reshape(-1, 2),
            *category_tables(ensemble.combinations, categories, first_combined),
            np.array(ensemble.depths, np.intp),
            np.array(ensemble.splits, np.intp, order="C"),
            np.array(ensemble.leaves, np.float64, order="C"),
        )

    def sums(self, numbers: Array, hashes: Index, given: Array) -> Floats:
        """The sum of each row's leaves, for each dimension. Each array has a row for each feature or `given` column."""
        size = numbers.shape[1]
        assert (len(numbers), len(hashes), len(given)) == self._shape
        assert hashes.shape[1] == size and (given.shape[1] == size or not len(given))  # noqa: PT018
        sums = np.zeros((self._dimensions, size))
        _score(sums, numbers, hashes, given, *self._tables)
        return sums


def _check(ensemble: Ensemble, numbers: int, categories: int, first_combined: int, columns: int) -> None:
    def within(indexes: Any, end: int) -> bool:
        return bool(np.all((np.asarray(indexes) >= 0) & (np.asarray(indexes) < end)))

    depths, combinations = np.asarray(ensemble.depths, np.intp), ensemble.combinations
    conditions = [
        within([column.number for column in ensemble.numbers], numbers),
        within([category for category, _ in ensemble.one_hots], categories),
        within(concatenated(combination.categories for combination in combinations), categories),
        within([column for combination in combinations for column, _ in combination.splits], first_combined),
        within([threshold for combination in combinations for _, threshold in combination.splits], 256),
        all(
            len(c.hashes).bit_count() == 1 and EMPTY in c.hashes and len(c.bins) == len(c.hashes) for c in combinations
        ),
        within(depths, MOST_LEVELS + 1) and ensemble.splits.shape == (depths.sum(), 2),
        within(ensemble.splits[:, 0], columns) and ensemble.leaves.shape[1] == (2**depths).sum(),
    ]
    if not all(conditions):
        raise ValueError("its trees do not fit its features")


@kernel
def _score(
    sums: Out[DoubleMatrix], numbers: SingleMatrix, categories: IntegerMatrix, given: ByteMatrix, first_given: int,
    number_columns: IntegerMatrix, borders: Singles, one_hots: IntegerMatrix,
    known: Integers, known_spans: IntegerMatrix, combinations: IntegerMatrix, parts: IntegerMatrix,
    hashes: Hashes, cells: Bytes,
    depths: Integers, splits: IntegerMatrix, leaves: DoubleMatrix,
) -> None:  # fmt: skip
    """One block's bins stay in the processor's nearest cache while the trees read them."""
    bins = np.zeros((first_given + len(given)) * BLOCK, np.uint8)
    for start in range(0, sums.shape[1], BLOCK):
        size = min(BLOCK, sums.shape[1] - start)
        bin_numbers(numbers, start, size, number_columns, borders, bins)
        bin_one_hots(categories, start, size, one_hots, len(number_columns), bins)
        bin_categories(categories, start, size, known, known_spans, combinations, parts, hashes, cells, bins)
        for column in range(len(given)):
            for row in range(size):
                bins[np.uint64((first_given + column) * BLOCK + row)] = given[column, np.uint64(start + row)]
        for dimension in range(len(sums)):
            _walk(bins, depths, splits, leaves[dimension], sums[dimension, start : start + size])


@allocating_subroutine
def _walk(bins: Array, depths: Index, splits: Index, leaves: Floats, sums: Floats) -> None:
    """Each row's leaves are added in the order of the trees, as CatBoost adds them, so the sums are the same."""
    low, high = np.zeros(_TREES * BLOCK, np.uint8), np.zeros(BLOCK, np.uint8)
    tree = split = leaf = 0
    while tree < len(depths):
        depth = depths[tree]
        together = depth <= 8 and tree + _TREES <= len(depths)
        for other in range(1, _TREES if together else 0):
            together &= depths[tree + other] == depth
        count, size = _TREES if together else 1, np.uint64(1 << depth)
        for other in range(count):
            set_bits(bins, splits, split + other * depth, min(depth, 8), low, other * BLOCK)
        if together:
            for row in range(len(sums)):
                total = sums[row]
                for other in range(_TREES):
                    total += leaves[np.uint64(leaf) + np.uint64(other) * size + low[other * BLOCK + row]]
                sums[row] = total
        else:
            set_bits(bins, splits, split + 8, depth - 8, high, 0)
            for row in range(len(sums)):
                sums[row] += leaves[leaf + low[row] + 256 * high[row]]
        tree, split, leaf = tree + count, split + count * depth, leaf + (count << depth)
