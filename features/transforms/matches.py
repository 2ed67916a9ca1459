"""How often a candidate's attribute occurs in a history: counted over a whole batch at once."""

from dataclasses import dataclass
from functools import cached_property
from itertools import repeat

import numpy as np

from rankstream.features.columns.frame import Arguments, Frame
from rankstream.features.columns.keys import number_keys
from rankstream.features.columns.layouts import (
    Block,
    Codes,
    Column,
    Lists,
    Numbers,
    Objects,
    Rows,
)
from rankstream.features.columns.types import FLOAT, STRING, Array, DataType, Floats, Index, Scope, list_of
from rankstream.features.graph.nodes import Input, Node, Op, apply, require
from rankstream.features.kernels import DoubleMatrix, Doubles, Flags, IntegerMatrix, Integers, Out, kernel, subroutine

_SEQUENCES = (tuple, frozenset)


def match_count(probe: Input, gallery: Node) -> Node:
    """How many of the gallery's values equal the probe. Lists within the gallery are flattened.

    A list-valued probe, such as a film's genres, counts the matches of each of its distinct values.
    Missing when the probe is missing, or the gallery is missing or empty.

    >>> values(match_count(film.genre, seen.genre))
    [2.0, 2.0]
    """
    return apply(MatchCount(), probe, apply(Leaves(), gallery))


def match_share(probe: Input, gallery: Node) -> Node:
    """The share of the gallery's values that `match_count` counts, from 0 to 1.

    >>> values(match_share(film.genre, seen.genre))
    [0.5, 0.5]
    """
    return apply(MatchShare(), match_count(probe, gallery), apply(Leaves(), gallery))


def _holds_lists(column: Column, column_type: DataType) -> bool:
    if column_type.kind == "any" and isinstance(column, Objects):
        return any(isinstance(value, _SEQUENCES) for value in column.values)
    return column_type.kind == "list"


def _leaves(column: Column, column_type: DataType) -> Lists:
    """Each row's values as one flat list, without the missing ones."""
    lists, item_type = column.lists(), column_type.item or column_type
    while _holds_lists(lists.items, item_type):
        inner, item_type = lists.items.lists(), item_type.item or item_type
        lists = Lists(inner.items, inner.bounds[lists.bounds], lists.absent)
    return lists.present()


@dataclass(frozen=True)
class Leaves(Op):
    """An op that flattens each row's nested lists into one, without the missing values."""

    def result_type(self, *inputs: DataType) -> DataType:
        require("a match", inputs[0], ("list",), "a list as its gallery")
        return list_of(inputs[0].leaf)

    def run(self, arguments: Arguments) -> Column:
        return _leaves(arguments.column(0), arguments.types[0])


@dataclass(frozen=True)
class MatchCount(Op):
    """The op of `match_count`."""

    def result_type(self, *inputs: DataType) -> DataType:
        for given in inputs:
            require("a match", given.leaf, ("str", "int", "float"), "strings or integers")
        return FLOAT

    def run(self, arguments: Arguments) -> Column:
        probe, gallery = arguments.column(0), arguments.column(1).lists()
        probe_scope, gallery_scope = arguments.step.input_scopes
        by_probe = probe_scope < min(gallery_scope, Scope.ACTION)
        return Numbers(
            _match_counts(probe, arguments.types[0], arguments.rows_of(0), gallery, arguments.rows_of(1), by_probe)
        )


@dataclass(frozen=True)
class MatchShare(Op):
    """The op of `match_share`."""

    def run(self, arguments: Arguments) -> Column:
        return Numbers(arguments.floats(0) / arguments.aligned(1, arguments.column(1).lists().lengths))


@dataclass(frozen=True)
class LiteralMatchBlock(Op):
    """An op that counts each of several literals in the same lists."""

    texts: tuple[str, ...]

    def run(self, arguments: Arguments) -> Column:
        gallery = arguments.column(0).lists()
        literals, codes, most_codes = _common_codes(Objects(self.texts), gallery.items)
        block = np.empty((len(literals), arguments.size))
        _match_literals(literals, codes, gallery.bounds, _zeros(most_codes), block)
        return Block(block.ravel(), len(literals))


@dataclass(frozen=True)
class MatchBlock(Op):
    """An op that matches coded columns of a candidate's row against the same columns of shared histories in its table.

    The columns all hold single values, or else there is one, of lists. For each history, the block has the counts of
    each column and then the shares.
    """

    names: tuple[str, ...]
    are_lists: bool
    histories: tuple[int, ...]
    """The number of each history in their stack."""

    @cached_property
    def _histories(self) -> Index:
        return np.array(self.histories)

    def run(self, arguments: Arguments) -> Column:
        frame, probes, stack = arguments.frame, arguments.column(0), arguments.column(1)
        assert isinstance(probes, Rows)
        assert isinstance(stack, Lists)
        store, rows, height = probes.store, stack.items, 2 * len(self.names) * len(self.histories)
        assert isinstance(rows, Rows)
        if rows.store is not store:  # Lookups of two levels can straddle a trim of the cache, which renumbers codes.
            galleries = (stack.take(np.arange(count := frame.sizes[1]) + at * count) for at in self.histories)
            return Block(np.ravel([self._one_by_one(probes, gallery, frame) for gallery in galleries]), height)
        block = np.empty(height * frame.size)
        sides = (probes.ids, frame.row_bounds, rows.ids, stack.bounds, self._histories)
        if self.are_lists:
            lists = store.lists(self.names[0])
            assert isinstance(lists.items, Codes)
            _match_lists(
                lists.items.codes, lists.bounds, lists.absent, *sides, _zeros(len(lists.items.vocabulary)), block
            )
        else:
            cells, places, most_codes = store.codes(self.names)
            _match_cells(cells, places, *sides, _zeros(most_codes), block)
        return Block(block, height)

    def _one_by_one(self, probes: Rows, gallery: Lists, frame: Frame) -> Floats:
        column_type = list_of(STRING) if self.are_lists else STRING
        counts, sizes = [], []
        for name in self.names:
            leaves = _leaves(gallery.with_items(gallery.items.field(name)), list_of(column_type))
            counts.append(_match_counts(probes.field(name), column_type, np.arange(frame.size), leaves, frame.owner))
            sizes.append(leaves.lengths[frame.owner])
        return np.concatenate([counts, np.divide(counts, sizes)])


def _match_counts(
    probe: Column, probe_type: DataType, rows: Index, gallery: Lists, gallery_rows: Index, by_probe: bool = False
) -> Floats:
    probes = _leaves(probe, probe_type) if _holds_lists(probe, probe_type) else None
    codes, gallery_codes, most_codes = _common_codes(probe if probes is None else probes.items, gallery.items)
    bounds, absent = (np.arange(len(codes) + 1), codes == 0) if probes is None else (probes.bounds, probes.absent)
    counts = np.empty(len(rows))
    _match(
        codes, bounds, absent, rows, gallery_codes, gallery.bounds, gallery_rows, by_probe, _zeros(most_codes), counts
    )
    return counts


def _common_codes(probe: Column, gallery: Column) -> tuple[Index, Index, int]:
    """Both columns as codes, in which 0 is a missing value, and a bound on them."""
    if isinstance(gallery, Codes) and isinstance(probe, Codes) and probe.vocabulary is gallery.vocabulary:
        return probe.codes, gallery.codes, len(gallery.vocabulary)
    if isinstance(gallery, Codes) and isinstance(gallery.vocabulary.words[-1], str):
        words, unknown = probe.texts(), len(gallery.vocabulary)
        return (
            np.fromiter(map(gallery.vocabulary.get, words, repeat(unknown)), np.intp, len(words)),
            gallery.codes,
            unknown + 1,
        )
    sizes = probe.size(), gallery.size()
    keys = b"\0".join([column.encoded_keys() for column, size in zip((probe, gallery), sizes, strict=True) if size])
    codes = number_keys(keys, sum(sizes))
    return codes[: sizes[0]], codes[sizes[0] :], len(codes) + 1


_scratch = np.zeros(0, np.intp)


def _zeros(size: int) -> Index:
    """A count for each code, which a kernel sets back to 0. Kernels hold the GIL, so all threads can share it."""
    global _scratch
    if len(zeros := _scratch) < size:
        zeros = _scratch = np.zeros(size + size // 2, np.intp)
    return zeros


@subroutine
def _tally(codes: Array, start: int, end: int, counts: Array, change: int) -> int:
    """Add to the count of each code of a span but the missing one, and return how many those are."""
    known = 0
    for at in range(start, end):
        code = np.uint64(codes[np.uint64(at)])
        counts[code] += change * (code != 0)
        known += code != 0
    return known


@subroutine
def _distinct_total(codes: Array, start: int, end: int, counts: Array) -> int:
    """The sum of the counts of a span's distinct codes. A count is negative for as long as it marks a code as seen."""
    total = 0
    for at in range(start, end):
        code = np.uint64(codes[np.uint64(at)])
        total, counts[code] = total + max(counts[code], 0), -abs(counts[code])
    for at in range(start, end):
        code = np.uint64(codes[np.uint64(at)])
        counts[code] = abs(counts[code])
    return total


@kernel
def _match(
    codes: Integers, bounds: Integers, absent: Flags, rows: Integers,
    gallery: Integers, gallery_bounds: Integers, gallery_rows: Integers,
    by_probe: bool, counts: Out[Integers], result: Out[Doubles],
) -> None:  # fmt: skip
    """The side that rows share is tallied once for them all: the gallery, or with `by_probe` the probe."""
    shared, tallied = codes if by_probe else gallery, (0, 0)
    for row in range(len(result)):
        probe = bounds[rows[row]], bounds[rows[row] + 1]
        items = gallery_bounds[gallery_rows[row]], gallery_bounds[gallery_rows[row] + 1]
        if tallied != (probe if by_probe else items):
            _tally(shared, tallied[0], tallied[1], counts, -1)
            tallied = probe if by_probe else items
            _tally(shared, tallied[0], tallied[1], counts, 1)
        total = 0 if by_probe else _distinct_total(codes, probe[0], probe[1], counts)
        for item in range(items[0], items[1] if by_probe else 0):
            total += counts[gallery[item]] > 0
        result[row] = np.nan if absent[rows[row]] or items[0] == items[1] else total
    _tally(shared, tallied[0], tallied[1], counts, -1)


@kernel
def _match_literals(
    literals: Integers, codes: Integers, bounds: Integers, counts: Out[Integers], block: Out[DoubleMatrix]
) -> None:
    for row in range(len(bounds) - 1):
        known = _tally(codes, bounds[row], bounds[row + 1], counts, 1)
        for number, code in enumerate(literals):
            block[number, row] = counts[code] if known else np.nan
        _tally(codes, bounds[row], bounds[row + 1], counts, -1)


@kernel
def _match_cells(
    cells: IntegerMatrix, places: Integers,
    probes: Integers, row_bounds: Integers, stack: Integers, stack_bounds: Integers, histories: Integers,
    counts: Out[Integers], block: Out[Doubles],
) -> None:  # fmt: skip
    size, requests = len(probes), len(row_bounds) - 1
    for request in range(requests):
        for column in range(len(places)):
            place = np.uint64(places[column])
            for history in range(len(histories)):
                at, known = histories[history] * requests + request, 0
                matches = np.uint64((2 * len(places) * history + column) * size)
                for item in range(stack_bounds[at], stack_bounds[at + 1]):
                    code = np.uint64(cells[np.uint64(stack[item]), place])
                    counts[code], known = counts[code] + 1, known + (code != 0)
                for row in range(np.uint64(row_bounds[request]), np.uint64(row_bounds[request + 1])):
                    code = np.uint64(cells[np.uint64(probes[row]), place])
                    block[matches + row] = counts[code] if code and known else np.nan
                for row in range(np.uint64(row_bounds[request]), np.uint64(row_bounds[request + 1])):
                    block[matches + np.uint64(len(places) * size) + row] = block[matches + row] / known
                for item in range(stack_bounds[at], stack_bounds[at + 1]):
                    counts[np.uint64(cells[np.uint64(stack[item]), place])] = 0


@kernel
def _match_lists(
    codes: Integers, bounds: Integers, absent: Flags,
    probes: Integers, row_bounds: Integers, stack: Integers, stack_bounds: Integers, histories: Integers,
    counts: Out[Integers], block: Out[Doubles],
) -> None:  # fmt: skip
    size, requests = len(probes), len(row_bounds) - 1
    for request in range(requests):
        for history in range(len(histories)):
            at, known = histories[history] * requests + request, 0
            for item in range(stack_bounds[at], stack_bounds[at + 1]):
                known += _tally(codes, bounds[stack[item]], bounds[stack[item] + 1], counts, 1)
            for row in range(row_bounds[request], row_bounds[request + 1]):
                total = _distinct_total(codes, bounds[probes[row]], bounds[probes[row] + 1], counts)
                block[2 * history * size + row] = np.nan if absent[probes[row]] or not known else total
                block[(2 * history + 1) * size + row] = block[2 * history * size + row] / known
            for item in range(stack_bounds[at], stack_bounds[at + 1]):
                _tally(codes, bounds[stack[item]], bounds[stack[item] + 1], counts, -1)
