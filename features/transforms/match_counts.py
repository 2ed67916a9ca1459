"""The counting of matches between probes and galleries, for a block of columns at once."""

from collections.abc import Sequence
from itertools import repeat

import numpy as np
from msgspec import Struct

from rankstream.features.columns.keys import number_keys
from rankstream.features.columns.layouts import Block, Codes, Column, Lists, Vocabulary
from rankstream.features.columns.types import Array, Index
from rankstream.features.kernels import Doubles, Flags, IntegerMatrix, Integers, Out, kernel, subroutine

_NO_BOUNDS, _NO_FLAGS, _ONE_STACK = np.empty(0, np.intp), np.empty(0, bool), np.zeros(1, np.intp)


class Side(Struct, eq=False, gc=False):
    """The values of probes or of galleries, as codes. Code 0 is a missing value."""

    cells: Index
    """A matrix of codes."""
    places: Index
    """The place in a row of `cells` of each column of the block."""
    code_count: int
    bounds: Index = _NO_BOUNDS
    """The rows of `cells` that each id has, if the values are lists. Otherwise an id is a row."""
    absent: Array = _NO_FLAGS
    """Whether each id's list is missing."""


def coded_sides(probes: Sequence[Column], galleries: Sequence[Column]) -> tuple[Side, Side]:
    """Some pairs of columns in common codes. The id of a value is its row."""
    coded = [_common_codes(_items(probe), _items(gallery)) for probe, gallery in zip(probes, galleries, strict=True)]
    probe_codes, gallery_codes, code_counts = zip(*coded, strict=True)
    return _side(probes[0], probe_codes, max(code_counts)), _side(galleries[0], gallery_codes, max(code_counts))


def count_matches(
    probes: Side,
    probe_ids: Index,
    galleries: Side,
    gallery_ids: Index,
    gallery_bounds: Index,
    runs: Index,
    stacks: Index = _ONE_STACK,
    with_shares: bool = True,
    is_probe_shared: bool = False,
) -> Block:
    """A block with a column of counts for each stack and each place, and then the same columns of shares.

    Row `i` has the probe `probe_ids[i]`. The rows from `runs[j]` up to `runs[j + 1]` share a gallery: number `j` of
    each of the `stacks`, whose ids `gallery_bounds` marks off. If neighbouring rows have a list as their common probe,
    `is_probe_shared` keeps the time in proportion to the sizes.
    """
    height = len(stacks) * len(probes.places) * (1 + with_shares)
    block = np.empty(height * len(probe_ids))
    _count(
        probes.cells, probes.places, probes.bounds, probes.absent, probe_ids,
        galleries.cells, galleries.places, galleries.bounds, gallery_ids, gallery_bounds,
        runs, stacks, is_probe_shared, _zeros(probes.code_count), block,
    )  # fmt: skip
    return Block(block, height)


def _items(column: Column) -> Column:
    return column.items if isinstance(column, Lists) else column


def _side(column: Column, codes: Sequence[Index], code_count: int) -> Side:
    cells = codes[0].reshape(-1, 1) if len(codes) == 1 else np.column_stack(codes)
    places = np.arange(len(codes))
    if isinstance(column, Lists):
        return Side(cells, places, code_count, column.bounds, column.absent)
    return Side(cells, places, code_count)


def _common_codes(probe: Column, gallery: Column) -> tuple[Index, Index, int]:
    """Both columns as codes, and the number of codes."""
    if isinstance(gallery, Codes) and isinstance(probe, Codes) and probe.vocabulary is gallery.vocabulary:
        return probe.codes, gallery.codes, len(gallery.vocabulary)
    if isinstance(gallery, Codes) and _holds_texts(gallery):
        return _codes_in(gallery.vocabulary, probe), gallery.codes, len(gallery.vocabulary) + 1
    if isinstance(probe, Codes) and _holds_texts(probe):
        return probe.codes, _codes_in(probe.vocabulary, gallery), len(probe.vocabulary) + 1
    keys = b"\0".join([column.encoded_keys() for column in (probe, gallery) if column.size()])
    codes = number_keys(keys, probe.size() + gallery.size())
    return codes[: probe.size()], codes[probe.size() :], len(codes) + 1


def _holds_texts(column: Codes) -> bool:
    return isinstance(column.vocabulary.words[-1], str)


def _codes_in(vocabulary: Vocabulary, column: Column) -> Index:
    """A column's codes in another's vocabulary. All the values that it lacks get the next code."""
    words = column.texts()
    return np.fromiter(map(vocabulary.get, words, repeat(len(vocabulary))), np.intp, len(words))


_scratch = np.zeros(0, np.intp)


def _zeros(size: int) -> Index:
    """A count for each code, which the kernel sets back to 0. It holds the GIL, so all threads can share them."""
    global _scratch
    zeros = _scratch
    if len(zeros) < size:
        zeros = _scratch = np.zeros(size + size // 2, np.intp)
    return zeros


@subroutine
def _tally(
    cells: Array, place: int, bounds: Array, ids: Array, first: int, last: int, counts: Array, change: int
) -> int:
    """Add `change` to the count of each code of `ids[first:last]` but the missing one, and return how many they are."""
    known = 0
    if not len(bounds):
        for at in range(first, last):
            code = np.uint64(cells[np.uint64(ids[np.uint64(at)]), np.uint64(place)])
            counts[code] += change * (code != 0)
            known += code != 0
        return known
    for at in range(first, last):
        for item in range(bounds[ids[at]], bounds[ids[at] + 1]):
            code = np.uint64(cells[np.uint64(item), np.uint64(place)])
            counts[code] += change * (code != 0)
            known += code != 0
    return known


@subroutine
def _distinct_total(cells: Array, place: int, start: int, end: int, counts: Array) -> int:
    """The sum of the counts of some rows' distinct codes. A count is negative while it marks its code as seen."""
    total = 0
    for item in range(start, end):
        code = np.uint64(cells[np.uint64(item), np.uint64(place)])
        total += max(counts[code], 0)
        counts[code] = -abs(counts[code])
    for item in range(start, end):
        code = np.uint64(cells[np.uint64(item), np.uint64(place)])
        counts[code] = abs(counts[code])
    return total


@kernel
def _count(
    cells: IntegerMatrix, places: Integers, bounds: Integers, absent: Flags, ids: Integers,
    gallery_cells: IntegerMatrix, gallery_places: Integers, gallery_lists: Integers,
    gallery_ids: Integers, gallery_bounds: Integers,
    runs: Integers, stacks: Integers, is_probe_shared: bool, counts: Out[Integers], block: Out[Doubles],
) -> None:  # fmt: skip
    """The side that rows share is tallied once for them all. That is the gallery, unless `is_probe_shared`."""
    size, run_count, columns = len(ids), len(runs) - 1, len(places)
    shares_at = len(stacks) * columns * size
    for run in range(run_count):
        for stack in range(len(stacks)):
            first = gallery_bounds[stacks[stack] * run_count + run]
            last = gallery_bounds[stacks[stack] * run_count + run + 1]
            known = 0
            for column in range(columns):
                place, gallery_place = places[column], gallery_places[column]
                out = np.uint64((stack * columns + column) * size)
                rows = range(np.uint64(runs[run]), np.uint64(runs[run + 1]))
                if is_probe_shared:  # Each run is one row, and each gallery id one value.
                    if run == 0 or ids[run] != ids[run - 1]:
                        _tally(cells, place, bounds, ids, run, run + 1, counts, 1)
                    total, known = 0, last - first
                    for at in range(first, last):
                        total += counts[gallery_cells[gallery_ids[at], gallery_place]] > 0
                    block[run] = total if known and not absent[ids[run]] else np.nan
                    if run == run_count - 1 or ids[run] != ids[run + 1]:
                        _tally(cells, place, bounds, ids, run, run + 1, counts, -1)
                else:
                    if column == 0 or gallery_place != gallery_places[column - 1]:
                        known = _tally(gallery_cells, gallery_place, gallery_lists, gallery_ids, first, last, counts, 1)
                    if len(bounds):
                        for row in rows:
                            total = _distinct_total(cells, place, bounds[ids[row]], bounds[ids[row] + 1], counts)
                            block[out + row] = total if known and not absent[ids[row]] else np.nan
                    else:
                        for row in rows:
                            code = np.uint64(cells[np.uint64(ids[row]), np.uint64(place)])
                            block[out + row] = counts[code] if known and code else np.nan
                    if column == columns - 1 or gallery_place != gallery_places[column + 1]:
                        _tally(gallery_cells, gallery_place, gallery_lists, gallery_ids, first, last, counts, -1)
                if len(block) > shares_at:
                    for row in rows:
                        block[np.uint64(shares_at) + out + row] = block[out + row] / known
