"""The bins of a block of rows: a byte for each column that trees read.

The columns are numbered in order: numbers, one-hot values, and then the columns of each combination.
"""

from collections.abc import Mapping, Sequence, Sized
from typing import Any, NamedTuple

import numpy as np

from rankstream.features.columns.layouts import bounds_of, concatenated
from rankstream.features.columns.types import Array, Index
from rankstream.features.kernels import allocating_subroutine, subroutine
from rankstream.models.trees.row_blocks import BLOCK, set_bits

MOST_BORDERS = 254
"""The most borders of one column. A feature with more has several columns."""
_SEARCH_COST = 4
"""The bytes of borders that a whole block is compared with in the time that one row's binary search takes."""
EMPTY = np.uint64(2**64 - 1)

_MULTIPLIER = np.uint64(0x4906BA494954CB65)
"""The constant with which CatBoost combines hashes."""
_INVERSE = np.uint64(pow(int(_MULTIPLIER), -1, 2**64))
_MOST_SPLITS, _MOST_CELLS = 8, 2**20
"""A larger combination is not written out as a plain array, but stays a hash table."""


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


def number_tables(columns: Sequence[NumberColumn], dtype: Any = np.float32) -> tuple[Index, Array]:
    """The arrays that `bin_numbers` reads, for numbers of this type."""
    borders = [np.append(column.borders, [np.inf] * (-len(column.borders) % 4)) for column in columns]
    sources = [(c.number, len(c.borders) * c.nan_is_highest) for c in columns]
    return np.column_stack([_matrix(sources, 2), _spans(borders)]), _joined(borders, dtype)


def category_tables(combinations: Sequence[Combination], categories: int, column: int) -> tuple[Array, ...]:
    """The arrays that `bin_categories` reads, for combinations whose first column is this one.

    Most combinations are of one category and a few splits. Each of those becomes a plain array, with a cell for each
    known category and each outcome of the splits, so that a row needs no search.
    """
    entries = {at: _entries(combination) for at, combination in enumerate(combinations) if _is_small(combination)}
    known = [
        np.unique(_joined([entries[at][0] for at in entries if combinations[at].categories[0] == number], np.intp))
        for number in range(categories)
    ]
    plain = _plain_arrays(combinations, entries, known)
    # The lowest bit of a plain array's place is that of the last split.
    splits = [c.splits[::-1] if at in plain else c.splits for at, c in enumerate(combinations)]
    parts = [[*((category, -1) for category in c.categories), *splits[at]] for at, c in enumerate(combinations)]
    hashes = [c.hashes[: 0 if at in plain else None] for at, c in enumerate(combinations)]
    cells = [plain.get(at, c.bins).T.ravel() for at, c in enumerate(combinations)]
    columns = column + _spans([c.bins.T for c in combinations])
    return (
        _joined(known, np.intp),
        _spans(known),
        np.column_stack([columns, _spans(parts), _spans(hashes), _spans(cells)]),
        _matrix(concatenated(parts), 2),
        _joined(hashes, np.uint64),
        _joined(cells, np.uint8),
    )


def _is_small(combination: Combination) -> bool:
    splits = len(combination.splits)
    return (
        len(combination.categories) == 1 and splits <= _MOST_SPLITS and len(combination.hashes) << splits <= _MOST_CELLS
    )


def _entries(combination: Combination) -> tuple[Index, Index, Index]:
    """The category, the splits' outcomes as bits, and the slot of each entry. Each step of its hash can be undone."""
    keys = combination.hashes[None, :]
    for _ in combination.splits:
        keys = np.vstack([keys * _INVERSE, keys * _INVERSE - _MULTIPLIER])
    categories = (keys * _INVERSE * _INVERSE).view(np.int64)
    bits, slots = ((categories == categories.astype(np.int32)) & (combination.hashes != EMPTY)).nonzero()
    return categories[bits, slots], bits, slots


def _plain_arrays(
    combinations: Sequence[Combination], entries: Mapping[int, tuple[Index, Index, Index]], known: Sequence[Index]
) -> dict[int, Array]:
    """The bins of each category's code and bits. Code 0 is that of an unknown category."""
    arrays = {}
    for at, (categories, bits, slots) in entries.items():
        (category,), splits, hashes, bins = combinations[at]
        size = len(known[category]) + 1 << len(splits)
        if size <= max(2**12, 16 * len(hashes)):
            arrays[at] = np.tile(bins[hashes == EMPTY][0], (size, 1))
            arrays[at][known[category].searchsorted(categories) + 1 << len(splits) | bits] = bins[slots]
    return arrays


def _matrix(rows: Sequence[Sequence[int]], width: int) -> Index:
    return np.array(rows, np.intp).reshape(-1, width)


def _joined(arrays: Sequence[Array], dtype: Any) -> Array:
    return np.concatenate([np.empty(0, dtype), *arrays], dtype=dtype)


def _spans(parts: Sequence[Sized]) -> Index:
    """The start and the end of each part, where they stand end to end."""
    bounds = bounds_of(np.array(list(map(len, parts)), np.intp))
    return np.column_stack([bounds[:-1], bounds[1:]])


@allocating_subroutine
def bin_numbers(numbers: Array, start: int, size: int, columns: Index, borders: Array, bins: Array) -> None:
    """A row of `columns` has a number, the bin of NaN, and the span of its borders, which is a multiple of four."""
    values, counts = np.zeros(BLOCK, borders.dtype), np.zeros(BLOCK, np.int32)
    for column in range(len(columns)):
        source, nan_bin, target = np.uint64(columns[column, 0]), np.int32(columns[column, 1]), np.uint64(column * BLOCK)
        for row in range(size):
            values[row] = numbers[source, np.uint64(start + row)]
        for row in range(BLOCK):
            counts[row] = 0
        first, last = columns[column, 2], columns[column, 3]
        if (last - first) * values.itemsize > _SEARCH_COST * size:
            _search_borders(values, size, borders, first, last, counts)
        else:
            _count_borders(values, borders, first, last, counts)
        for row in range(BLOCK):
            bins[target + np.uint64(row)] = nan_bin if np.isnan(values[row]) else counts[row]


@subroutine
def _count_borders(values: Array, borders: Array, first: int, last: int, counts: Array) -> None:
    for at in range(first, last, 4):
        a, b, c, d = borders[at], borders[at + 1], borders[at + 2], borders[at + 3]
        for row in range(BLOCK):
            value = values[row]
            counts[row] += np.int32(value > a) + np.int32(value > b) + np.int32(value > c) + np.int32(value > d)


@subroutine
def _search_borders(values: Array, size: int, borders: Array, first: int, last: int, counts: Array) -> None:
    """A binary search for all the rows at once, so that none waits for another."""
    left = last - first
    while left:
        step = (left + 1) // 2
        for row in range(size):
            counts[row] += np.int32(step * (values[row] > borders[np.uint64(first + step - 1 + counts[row])]))
        left -= step


@subroutine
def bin_one_hots(categories: Index, start: int, size: int, one_hots: Index, column: int, bins: Array) -> None:
    """A row of `one_hots` has a category and a hash. The bin is 1 where the category has that hash."""
    for at in range(len(one_hots)):
        for row in range(size):
            bins[(column + at) * BLOCK + row] = categories[one_hots[at, 0], start + row] == one_hots[at, 1]


@allocating_subroutine
def bin_categories(
    categories: Index, start: int, size: int, known: Index, known_spans: Index,
    combinations: Index, parts: Index, hashes: Array, cells: Array, bins: Array,
) -> None:  # fmt: skip
    """A row of `combinations` has the spans of its columns, `parts`, `hashes` (none if it is plain) and `cells`."""
    codes, places = np.zeros((len(categories), BLOCK), np.uint32), np.zeros(BLOCK, np.uint32)
    keys, bits = np.empty(BLOCK, np.uint64), np.empty(BLOCK, np.uint8)
    for at in range(len(categories)):
        _find_codes(categories, at, start, size, known, known_spans[at, 0], known_spans[at, 1], codes)
    for at in range(len(combinations)):
        first, last = combinations[at, 2], combinations[at, 3]
        if combinations[at, 4] == combinations[at, 5]:
            _place_plainly(codes, parts, first, last, bins, bits, places)
        else:
            _hash_parts(categories, start, size, parts, first, last, bins, keys)
            _search(keys, size, hashes, combinations[at, 4], combinations[at, 5], places)
        width = combinations[at, 1] - combinations[at, 0]
        for offset in range(width):
            source = np.uint64(combinations[at, 6] + offset * ((combinations[at, 7] - combinations[at, 6]) // width))
            target = np.uint64((combinations[at, 0] + offset) * BLOCK)
            for row in range(size):
                bins[target + np.uint64(row)] = cells[source + places[row]]


@subroutine
def _find_codes(
    categories: Index, at: int, start: int, size: int, known: Index, low: int, high: int, codes: Array
) -> None:
    """A binary search for all the rows at once, so that none waits for another. A code is a place from 1, or 0."""
    left = high - low
    while left > 1:
        for row in range(size):
            is_above = known[np.uint64(low + left // 2) + codes[at, row]] <= categories[at, np.uint64(start + row)]
            codes[at, row] += np.uint32(left // 2 * is_above)
        left -= left // 2
    for row in range(size * left):
        is_known = known[np.uint64(low) + codes[at, row]] == categories[at, np.uint64(start + row)]
        codes[at, row] = (codes[at, row] + 1) * is_known


@subroutine
def _place_plainly(codes: Array, parts: Index, first: int, last: int, bins: Array, bits: Array, places: Array) -> None:
    """The first part is the category, and each of the others a split."""
    set_bits(bins, parts, first + 1, last - first - 1, bits, 0)
    category, factor = np.uint64(parts[first, 0]), np.uint32(1 << last - first - 1)
    for row in range(BLOCK):
        places[row] = codes[category, row] * factor + bits[row]


@subroutine
def _hash_parts(
    categories: Index, start: int, size: int, parts: Index, first: int, last: int, bins: Array, keys: Array
) -> None:
    """A part is a split's column and threshold, or a category and -1."""
    for row in range(BLOCK):
        keys[row] = 0
    for part in range(first, last):
        source, threshold = parts[part, 0], parts[part, 1]
        for row in range(size if threshold < 0 else 0):
            keys[row] = _MULTIPLIER * (keys[row] + _MULTIPLIER * np.uint64(categories[source, np.uint64(start + row)]))
        for row in range(0 if threshold < 0 else size):
            keys[row] = _MULTIPLIER * (keys[row] + _MULTIPLIER * np.uint64(bins[source * BLOCK + row] > threshold))


@subroutine
def _search(keys: Array, size: int, hashes: Array, first: int, last: int, places: Array) -> None:
    base, mask = np.uint64(first), np.uint64(last - first - 1)
    for row in range(size):
        slot = keys[row] & mask
        while hashes[base + slot] != keys[row] and hashes[base + slot] != EMPTY:
            slot = (slot + np.uint64(1)) & mask
        places[row] = slot
