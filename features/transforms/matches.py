"""How often a candidate's attribute occurs in a history: counted over a whole batch at once."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rankstream.features.columns.frame import Arguments
from rankstream.features.columns.layouts import (
    Codes,
    Column,
    Lists,
    Objects,
    Rows,
    RowsById,
)
from rankstream.features.columns.types import DataType, Index, Scope, list_of
from rankstream.features.graph.nodes import Input, Node, Op, Pick, apply, require
from rankstream.features.transforms.match_counts import Side, coded_sides, count_matches

COUNT, SHARE = range(2)
"""The halves of a block of matches."""
_SEQUENCES = (tuple, frozenset)
_FIRST = np.zeros(1, np.intp)


def match_count(probe: Input, gallery: Node) -> Node:
    """How many of the gallery's values equal the probe. Lists within the gallery are flattened.

    A list-valued probe, such as a film's genres, counts the matches of each of its distinct values.
    Missing when the probe is missing, or the gallery is missing or empty.

    >>> values(match_count(film.genre, seen.genre))
    [2.0, 2.0]
    """
    return apply(Pick(COUNT), _matches(probe, gallery))


def match_share(probe: Input, gallery: Node) -> Node:
    """The share of the gallery's values that `match_count` counts, from 0 to 1.

    >>> values(match_share(film.genre, seen.genre))
    [0.5, 0.5]
    """
    return apply(Pick(SHARE), _matches(probe, gallery))


def _matches(probe: Input, gallery: Node) -> Node:
    return apply(Matches(), probe, apply(Leaves(), gallery))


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

    is_costly = True

    def result_type(self, *inputs: DataType) -> DataType:
        require("a match", inputs[0], ("list",), "a list as its gallery")
        return list_of(inputs[0].leaf)

    def run(self, arguments: Arguments) -> Column:
        column = arguments.column(0)
        return _leaves(column if arguments.rows is None else column.take(arguments.rows), arguments.types[0])


@dataclass(frozen=True)
class Matches(Op):
    """An op that matches a probe against a gallery. Its block has the counts, and then the shares."""

    def result_type(self, *inputs: DataType) -> DataType:
        for given in inputs:
            require("a match", given.leaf, ("str", "int", "float"), "strings or integers")
        return DataType("any", size=2)

    def run(self, arguments: Arguments) -> Column:
        probe, gallery = arguments.column(0), arguments.column(1).lists()
        probe_scope, gallery_scope = arguments.step.input_scopes
        holds_lists = _holds_lists(probe, arguments.types[0])
        probes, galleries = coded_sides([_leaves(probe, arguments.types[0]) if holds_lists else probe], [gallery.items])
        return count_matches(
            probes,
            arguments.rows_of(0),
            galleries,
            np.arange(gallery.bounds[-1]),
            gallery.bounds,
            _runs(arguments),
            is_probe_shared=holds_lists and probe_scope < min(gallery_scope, Scope.ACTION),
        )


@dataclass(frozen=True)
class LiteralMatches(Op):
    """The `Matches` of several literals in one gallery, gathered into one block."""

    is_costly = True

    texts: tuple[str, ...]
    with_shares: bool

    def run(self, arguments: Arguments) -> Column:
        gallery = arguments.lists(0)
        literals, galleries = coded_sides([Objects(self.texts)], [gallery.items])
        places = np.arange(len(self.texts))
        return count_matches(
            Side(literals.cells.reshape(1, -1), places, literals.code_count),
            np.zeros(arguments.size, np.intp),
            Side(galleries.cells, np.zeros_like(places), galleries.code_count),
            np.arange(gallery.bounds[-1]),
            gallery.bounds,
            np.arange(arguments.size + 1),
            with_shares=self.with_shares,
        )


@dataclass(frozen=True)
class TableMatches(Op):
    """The `Matches` of some columns of a candidate's row in the same columns of several histories, in one block.

    Its inputs are the candidates' rows and the stack of the histories' rows. The columns all hold single values, or
    else there is one, of lists.
    """

    names: tuple[str, ...]
    are_lists: bool
    histories: tuple[int, ...]
    """The number of each history in their stack."""
    with_shares: bool

    @cached_property
    def _histories(self) -> Index:
        return np.array(self.histories)

    def run(self, arguments: Arguments) -> Column:
        candidates, stack = arguments.column(0), arguments.column(1).lists()
        history_rows = stack.items
        assert isinstance(candidates, Rows)
        assert isinstance(history_rows, Rows)
        probe_ids, gallery_ids = candidates.ids, history_rows.ids
        if candidates.store is history_rows.store:
            probes = galleries = self._stored_side(candidates.store)
        else:  # Lookups of two levels can straddle a trim of the cache, which renumbers the codes.
            probes, galleries = coded_sides(self._columns(candidates), self._columns(history_rows))
            probe_ids, gallery_ids = np.arange(len(probe_ids)), np.arange(len(gallery_ids))
        runs = arguments.frame.row_bounds
        return count_matches(
            probes, probe_ids, galleries, gallery_ids, stack.bounds, runs, self._histories, self.with_shares
        )

    def _stored_side(self, store: RowsById) -> Side:
        if not self.are_lists:
            return Side(*store.codes(self.names))
        lists = store.lists(self.names[0])
        assert isinstance(lists.items, Codes)
        return Side(lists.items.codes.reshape(-1, 1), _FIRST, len(lists.items.vocabulary), lists.bounds, lists.absent)

    def _columns(self, rows: Rows) -> list[Column]:
        return [rows.field(name).lists() if self.are_lists else rows.field(name) for name in self.names]


def _runs(arguments: Arguments) -> Index:
    """The bounds of the result's rows that share each gallery."""
    scope = arguments.step.input_scopes[1]
    if scope is Scope.SHARED and arguments.step.scope.per_action:
        return arguments.frame.row_bounds
    return np.arange(arguments.size + 1) if scope else np.array([0, arguments.size])
