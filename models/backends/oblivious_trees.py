"""The compiled walk of oblivious trees, in which every node of one level has the same split.

Each row first gets a byte, its bin, for each column that the trees read. A split holds where its column's bin is above
its threshold, and a tree's splits are the bits of its leaf's number.
"""

from collections.abc import Sequence, Sized
from typing import Any, NamedTuple

import numpy as np

from rankstream.features.columns.layouts import bounds_of, concatenated
from rankstream.features.columns.types import Array, Floats, Index
from rankstream.features.kernels import (
    ByteMatrix,
    Bytes,
    Doubles,
    Hashes,
    IntegerMatrix,
    Integers,
    Out,
    SingleMatrix,
    Singles,
    kernel,
    subroutine,
)

MOST_BORDERS = 254
"""The most borders of one column. A feature with more has several columns."""
MOST_LEVELS = 16
_BLOCK = 128
"""Rows are taken this many at a time, so that the loops have a fixed length and become vector instructions."""
_TREES = 8
"""Trees of one depth are taken this many at a time, which spares most of the writes to the sums."""
_EMPTY = np.uint64(2**64 - 1)
_MULTIPLIER = np.uint64(0x4906BA494954CB65)
"""The constant with which CatBoost combines hashes."""


class NumberColumn(NamedTuple):
    """A column whose bin counts the borders that are below a number."""

    number: int
    borders: Array
    nan_is_highest: bool


class Combination(NamedTuple):
    """A hash table from a combination of categories and splits to the bins of some columns."""

    categories: Sequence[int]
    splits: Sequence[tuple[int, int]]
    """Each split's column and threshold. The column is a number's or a one-hot value's."""
    hashes: Array
    """The hash in each slot, or all ones in an empty slot. Their number is a power of two."""
    bins: Array
    """The bins of each slot, where an empty slot has those of an unknown combination."""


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
        self.first_given = len(ensemble.numbers) + len(ensemble.one_hots)
        self.first_given += sum(combination.bins.shape[1] for combination in ensemble.combinations)
        self._shape, self._columns = (numbers, categories), self.first_given + ensemble.given
        _check(ensemble, numbers, categories, self._columns)
        borders = [np.append(c.borders, [np.inf] * (-len(c.borders) % 4)) for c in ensemble.numbers]
        sources = [(c.number, len(c.borders) * c.nan_is_highest) for c in ensemble.numbers]
        self._numbers = (_matrix(sources), _joined(borders, np.float32), _bounds(borders))
        combinations = ensemble.combinations
        parts = [[*((category, -1) for category in c.categories), *c.splits] for c in combinations]
        hashes, bins = [c.hashes for c in combinations], [c.bins.ravel() for c in combinations]
        self._categories = (
            _matrix(ensemble.one_hots),
            _matrix(concatenated(parts)),
            np.column_stack([_bounds(parts), _bounds(hashes), _bounds(bins)]),
            _joined(hashes, np.uint64),
            _joined(bins, np.uint8),
            len(ensemble.numbers),
        )
        self._trees = (np.array(ensemble.depths, np.intp), np.array(ensemble.splits, np.intp, order="C"))
        self._leaves = list(np.array(ensemble.leaves, np.float64, order="C"))

    def bins(self, numbers: Array, hashes: Index) -> Array:
        """The bins of some rows, with a row for each column. The `given` columns are left for the caller to fill."""
        assert (len(numbers), len(hashes)) == self._shape
        size = numbers.shape[1]
        assert size == hashes.shape[1]
        bins = np.zeros((self._columns, size + -size % _BLOCK), np.uint8)
        _bin_numbers(numbers, *self._numbers, bins)
        if len(hashes):
            _bin_categories(hashes, *self._categories, bins)
        return bins

    def sums(self, bins: Array, size: int) -> list[Floats]:
        """The sum of each row's leaves, for each dimension."""
        results = []
        for leaves in self._leaves:
            _walk(bins, *self._trees, leaves, sums := np.zeros(size))
            results.append(sums)
        return results


def _check(ensemble: Ensemble, numbers: int, categories: int, columns: int) -> None:
    def within(indexes: Any, end: int) -> bool:
        return bool(np.all((np.asarray(indexes) >= 0) & (np.asarray(indexes) < end)))

    depths, combinations = np.asarray(ensemble.depths, np.intp), ensemble.combinations
    conditions = [
        within([column.number for column in ensemble.numbers], numbers),
        within([category for category, _ in ensemble.one_hots], categories),
        within(concatenated(combination.categories for combination in combinations), categories),
        within([column for combination in combinations for column, _ in combination.splits], columns),
        within([threshold for combination in combinations for _, threshold in combination.splits], 256),
        all(
            len(c.hashes).bit_count() == 1 and _EMPTY in c.hashes and len(c.bins) == len(c.hashes) for c in combinations
        ),
        within(depths, MOST_LEVELS + 1) and ensemble.splits.shape == (depths.sum(), 2),
        within(ensemble.splits[:, 0], columns) and ensemble.leaves.shape[1] == (2**depths).sum(),
    ]
    if not all(conditions):
        raise ValueError("its trees do not fit its features")


def _matrix(pairs: Sequence[tuple[int, int]]) -> Index:
    return np.array(pairs, np.intp).reshape(-1, 2)


def _joined(arrays: Sequence[Array], dtype: Any) -> Array:
    return np.concatenate([np.empty(0, dtype), *arrays], dtype=dtype)


def _bounds(parts: Sequence[Sized]) -> Index:
    return bounds_of(np.array(list(map(len, parts)), np.intp))


@kernel
def _bin_numbers(
    numbers: SingleMatrix, sources: IntegerMatrix, borders: Singles, bounds: Integers, bins: Out[ByteMatrix]
) -> None:
    """`sources` has each column's number and the bin of NaN. Each column's borders are padded to a multiple of four."""
    values, counts = np.zeros(_BLOCK, np.float32), np.zeros(_BLOCK, np.int32)
    for column in range(len(sources)):
        for start in range(0, numbers.shape[1], _BLOCK):
            given, target = numbers[sources[column, 0], start : start + _BLOCK], bins[column, start:]
            for row in range(len(given)):
                values[row] = given[row]
            for row in range(_BLOCK):
                counts[row] = np.int32(sources[column, 1]) if np.isnan(values[row]) else np.int32(0)
            for at in range(bounds[column], bounds[column + 1], 4):
                a, b, c, d = borders[at], borders[at + 1], borders[at + 2], borders[at + 3]
                for row in range(_BLOCK):
                    value = values[row]
                    counts[row] += np.int32(value > a) + np.int32(value > b) + np.int32(value > c) + np.int32(value > d)
            for row in range(_BLOCK):
                target[row] = counts[row]


@kernel
def _bin_categories(
    categories: IntegerMatrix, one_hots: IntegerMatrix, parts: IntegerMatrix, bounds: IntegerMatrix,
    hashes: Hashes, table_bins: Bytes, column: int, bins: Out[ByteMatrix],
) -> None:  # fmt: skip
    """`bounds` has each combination's start in `parts`, `hashes` and `table_bins`. A category's threshold is -1."""
    size = categories.shape[1]
    for value in range(len(one_hots)):
        for row in range(size):
            bins[column, row] = categories[one_hots[value, 0], row] == one_hots[value, 1]
        column += 1
    keys = np.empty(size, np.uint64)
    for table in range(len(bounds) - 1):
        keys[:] = 0
        for part in range(bounds[table, 0], bounds[table + 1, 0]):
            source, threshold = parts[part, 0], parts[part, 1]
            for row in range(size if threshold < 0 else 0):
                keys[row] = _MULTIPLIER * (keys[row] + _MULTIPLIER * np.uint64(categories[source, row]))
            for row in range(0 if threshold < 0 else size):
                keys[row] = _MULTIPLIER * (keys[row] + _MULTIPLIER * np.uint64(bins[source, row] > threshold))
        slots, found = (
            hashes[bounds[table, 1] : bounds[table + 1, 1]],
            table_bins[bounds[table, 2] : bounds[table + 1, 2]],
        )
        mask, width = np.uint64(len(slots) - 1), len(found) // len(slots)
        for row in range(size):
            slot = keys[row] & mask
            while slots[slot] != keys[row] and slots[slot] != _EMPTY:
                slot = (slot + np.uint64(1)) & mask
            keys[row] = slot * np.uint64(width)
        for offset in range(width):
            target, source_bins = bins[column + offset], found[offset:]
            for row in range(size):
                target[row] = source_bins[keys[row]]
        column += width


@kernel
def _walk(bins: ByteMatrix, depths: Integers, splits: IntegerMatrix, leaves: Doubles, sums: Out[Doubles]) -> None:
    """Each row's leaves are added in the order of the trees, as CatBoost adds them, so the sums are the same."""
    low, high = np.zeros(_TREES * _BLOCK, np.uint8), np.zeros(_BLOCK, np.uint8)
    cells, width, levels = bins.reshape(-1), bins.shape[1], splits.reshape(-1)
    for start in range(0, len(sums), _BLOCK):
        block, tree, split, leaf = sums[start : start + _BLOCK], 0, 0, 0
        while tree < len(depths):
            depth = depths[tree]
            together = depth <= 8 and tree + _TREES <= len(depths)
            for other in range(1, _TREES if together else 0):
                together &= depths[tree + other] == depth
            count, size = _TREES if together else 1, np.uint64(1 << depth)
            for other in range(count):
                _set_bits(cells, width, start, levels, split + other * depth, min(depth, 8), low, other * _BLOCK)
            if together:
                for row in range(len(block)):
                    total = block[row]
                    for other in range(_TREES):
                        total += leaves[np.uint64(leaf) + np.uint64(other) * size + low[other * _BLOCK + row]]
                    block[row] = total
            else:
                _set_bits(cells, width, start, levels, split + 8, depth - 8, high, 0)
                for row in range(len(block)):
                    block[row] += leaves[leaf + low[row] + 256 * high[row]]
            tree, split, leaf = tree + count, split + count * depth, leaf + (count << depth)


@subroutine
def _set_bits(cells: Array, width: int, start: int, levels: Array, first: int, count: int, out: Array, at: int) -> None:
    """Write a block's leaf numbers for up to eight levels. Unsigned indexes spare the test for negative ones."""
    for row in range(_BLOCK):
        out[np.uint64(at + row)] = 0
    for level in range(count):
        source = levels[np.uint64(2 * (first + level))] * width + start
        threshold, bit = np.uint8(levels[np.uint64(2 * (first + level) + 1)]), np.uint8(1 << level)
        for row in range(_BLOCK):
            out[np.uint64(at + row)] |= bit if cells[np.uint64(source + row)] > threshold else np.uint8(0)
