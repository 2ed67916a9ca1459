"""How often a candidate's attribute occurs in a history: counted over a whole batch at once."""

from dataclasses import dataclass

import numpy as np

from rankstream.features.columns import Codes, Column, Lists, Numbers, Objects, Vocabulary
from rankstream.features.datatypes import FLOAT, Array, DataType, Index, list_of
from rankstream.features.frame import Arguments
from rankstream.features.nodes import Input, Node, Op, apply, require
from rankstream.features.numeric import Aggregate, ratio
from rankstream.features.values import to_labels

_SEQUENCES = (tuple, frozenset)


def match_count(probe: Input, gallery: Node) -> Node:
    """How many of the gallery's values equal the probe. Lists within the gallery are flattened.

    A list-valued probe, such as a film's genres, counts the matches of each of its distinct values.
    Missing when the probe is missing, or the gallery is missing or empty.
    """
    return apply(_MatchCount(), probe, apply(_Leaves(), gallery))


def match_share(probe: Input, gallery: Node) -> Node:
    """`match_count` over the number of values in the gallery: from 0 to 1."""
    return ratio(match_count(probe, gallery), apply(Aggregate("length"), apply(_Leaves(), gallery)))


def _holds_lists(column: Column, column_type: DataType) -> bool:
    if column_type.kind == "any" and isinstance(column, Objects):
        return any(isinstance(value, _SEQUENCES) for value in column.values)
    return column_type.kind == "list"


def _leaves(column: Column, column_type: DataType) -> Lists:
    """Each row's values as one flat list, without the missing ones."""
    lists, item_type = column.lists(), column_type.item or column_type
    while _holds_lists(lists.items, item_type):
        inner, item_type = lists.items.lists(), item_type.item or item_type
        owner = lists.owner[inner.owner]
        lists = Lists(inner.items, np.bincount(owner, minlength=len(lists.lengths)), lists.absent, owner)
    return lists.present()


@dataclass(frozen=True)
class _Leaves(Op):
    def result_type(self, *inputs: DataType) -> DataType:
        require("a match", inputs[0], ("list",), "a list as its gallery")
        return list_of(inputs[0].leaf)

    def run(self, arguments: Arguments) -> Column:
        return _leaves(arguments.column(0), arguments.types[0])


@dataclass(frozen=True)
class _MatchCount(Op):
    def result_type(self, *inputs: DataType) -> DataType:
        for given in inputs:
            require("a match", given.leaf, ("label", "int", "float"), "strings or integers")
        return FLOAT

    def run(self, arguments: Arguments) -> Column:
        probe, gallery = arguments.column(0), arguments.column(1).lists()
        gallery_rows = arguments.index(1)
        if gallery_rows is None:
            gallery_rows = np.arange(arguments.size)
        if _holds_lists(probe, arguments.types[0]):
            lists, index = _leaves(probe, arguments.types[0]), arguments.index(0)
            lists = lists if index is None else lists.take(index)
            codes, gallery_codes, width = _common_codes(lists.items, gallery.items)
            rows, codes = np.divmod(np.unique(lists.owner * width + codes), width)
            each = _occurrences(gallery_rows[rows] * width + codes, gallery, gallery_codes, width)
            counts = np.bincount(rows, weights=each, minlength=arguments.size).astype(np.float64)
            counts[lists.absent] = np.nan
        else:
            codes, gallery_codes, width = _common_codes(probe, gallery.items)
            codes = arguments.aligned(0, codes)
            counts = _occurrences(gallery_rows * width + codes, gallery, gallery_codes, width)
            counts[codes == 0] = np.nan
        if np.count_nonzero(gallery.lengths) < len(gallery.lengths):
            counts[(gallery.lengths == 0)[gallery_rows]] = np.nan
        return Numbers(counts)


def _common_codes(probe: Column, gallery: Column) -> tuple[Index, Index, int]:
    """Both columns as codes of one vocabulary, and its size. One table column is that already."""
    if not (isinstance(probe, Codes) and isinstance(gallery, Codes) and probe.vocabulary is gallery.vocabulary):
        vocabulary = Vocabulary()
        probe = vocabulary.encode(to_labels(probe.objects()))
        gallery = vocabulary.encode(to_labels(gallery.objects()))
    return probe.codes, gallery.codes, len(probe.vocabulary)


def _occurrences(wanted: Index, gallery: Lists, codes: Index, width: int) -> Array:
    """How often each `row * width + code` occurs in the gallery."""
    present = gallery.owner * width + codes
    cells = len(gallery.lengths) * width
    # Counting into cells beats sorting unless nearly all of them stay empty.
    if cells <= 32 * (len(wanted) + len(present)):
        return np.bincount(present, minlength=cells)[wanted].astype(np.float64)
    present.sort()
    return (present.searchsorted(wanted, "right") - present.searchsorted(wanted)).astype(np.float64)
