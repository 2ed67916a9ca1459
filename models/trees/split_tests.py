"""The splits of binary trees as tests on bytes, each of the form `bin & mask > threshold`.

A number's bin counts the thresholds that are below it. A category's bin holds its answers to eight splits.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rankstream.features.columns.types import Array, Floats, Index
from rankstream.features.kernels import allocating_subroutine
from rankstream.models.errors import PackageError
from rankstream.models.trees.bins import MOST_BORDERS, NumberColumn, number_tables
from rankstream.models.trees.row_blocks import BLOCK

_ZERO = float(np.float32(1e-35))
"""LightGBM takes a number for zero up to this size."""
_MOST_CODES = 2**24
_UNKNOWN, _MISSING = 0, 1
"""The first places among a column's answers. The categories that some split names follow."""


class Split(NamedTuple):
    """An inner node. A row goes left if its value is at most `threshold`, or else if it is among the `categories`."""

    column: int
    left: int
    right: int
    """The places of its children in their tree."""
    threshold: float = 0.0
    missing_goes_right: bool = False
    zero_is_missing: bool = False
    categories: tuple[int, ...] | None = None


class Test(NamedTuple):
    """A test on a column of bins, which the rows that go right pass."""

    column: int
    threshold: int
    mask: int = 255


class SplitTests:
    """The tests of some splits over so many `columns`, and the `tables` from which a block's bins are made."""

    def __init__(self, splits: Sequence[Split], columns: int) -> None:
        for split in splits:
            if not 0 <= split.column < columns or not all(0 <= code < _MOST_CODES for code in split.categories or ()):
                raise PackageError("the model is damaged: a split names no column, or no category")
        self._columns = columns
        self._zeroless = sorted({split.column for split in splits if split.zero_is_missing})
        """The columns that are given a second time, after all the others, with their zeros missing."""
        self._tests: dict[Any, Test] = {}
        numbers = self._number_columns([split for split in splits if split.categories is None])
        of_categories = self._category_tables([split for split in splits if split.categories is not None], len(numbers))
        self.tables = (*number_tables(numbers, np.float64), *of_categories)

    def of(self, split: Split) -> Test:
        """The test of one of its splits."""
        return self._tests[_question(split)]

    def inputs(self, matrix: Array) -> Floats:
        """What the bins are made from, for a matrix with a row for each column."""
        assert len(matrix) == self._columns
        if self._zeroless:
            repeated = matrix[self._zeroless]
            matrix = np.vstack([matrix, np.where(np.abs(repeated) <= _ZERO, np.nan, repeated)])
        return np.ascontiguousarray(matrix, np.float64)

    def _number_columns(self, splits: Sequence[Split]) -> list[NumberColumn]:
        by_input: dict[tuple[int, bool], dict[float, Split]] = defaultdict(dict)
        for split in splits:
            number = self._columns + self._zeroless.index(split.column) if split.zero_is_missing else split.column
            by_input[number, split.missing_goes_right][split.threshold] = split
        columns: list[NumberColumn] = []
        for (number, missing_goes_right), by_threshold in by_input.items():
            thresholds = sorted(by_threshold)
            for start in range(0, len(thresholds), MOST_BORDERS):
                borders = thresholds[start : start + MOST_BORDERS]
                for bin_, border in enumerate(borders):
                    self._tests[_question(by_threshold[border])] = Test(len(columns), bin_)
                columns.append(NumberColumn(number, np.array(borders), missing_goes_right))
        return columns

    def _category_tables(self, splits: Sequence[Split], next_column: int) -> tuple[Array, ...]:
        """The arrays that `bin_category_sets` reads."""
        by_column: dict[int, dict[Any, Split]] = defaultdict(dict)
        for split in splits:
            by_column[split.column][_question(split)] = split
        rows, all_places, all_answers = [], np.empty(0, np.int64), np.empty(0, np.uint8)
        for column, by_question in by_column.items():
            places, answers = _answers(list(by_question.values()))
            for number, question in enumerate(by_question):
                self._tests[question] = Test(next_column + number // 8, 0, 1 << number % 8)
            next_column += len(answers)
            rows.append((column, len(all_places), len(places), len(all_answers), *answers.shape))
            all_places, all_answers = np.append(all_places, places), np.append(all_answers, answers)
        return np.array(rows, np.int64).reshape(-1, 6), all_places, all_answers


def _question(split: Split) -> tuple[Any, ...]:
    """A split without its children."""
    return split.column, split.threshold, split.missing_goes_right, split.zero_is_missing, split.categories


def _answers(splits: Sequence[Split]) -> tuple[Index, Array]:
    """The place of each code among the answers, and a row of those for every eight splits, with a bit for each."""
    named = sorted({code for split in splits for code in split.categories or ()})
    places = np.full(max(named, default=0) + 1, _UNKNOWN)
    places[named] = _MISSING + 1 + np.arange(len(named))
    goes_right = np.ones((len(splits), _MISSING + 1 + len(named)), bool)
    for answers, split in zip(goes_right, splits, strict=True):
        answers[places[list(split.categories or ())]] = False
        answers[_MISSING] = split.missing_goes_right
    return places, np.packbits(goes_right, axis=0, bitorder="little")


@allocating_subroutine
def bin_category_sets(
    inputs: Floats, start: int, size: int, columns: Index, places: Index, answers: Array, target: int, bins: Array
) -> None:
    """A row of `columns` has an input, the start and the number of its `places`, and its answers' start and shape."""
    found = np.zeros(BLOCK, np.uint32)
    for column in range(len(columns)):
        for row in range(size):
            code = inputs[columns[column, 0], start + row]
            found[row] = _MISSING if np.isnan(code) else _UNKNOWN
            if 0 <= code < columns[column, 2]:
                found[row] = places[columns[column, 1] + int(code)]
        for group in range(columns[column, 4]):
            source, first = np.uint64(columns[column, 3] + group * columns[column, 5]), np.uint64(target * BLOCK)
            for row in range(size):
                bins[first + np.uint64(row)] = answers[source + found[row]]
            target += 1
