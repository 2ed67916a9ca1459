"""How often a candidate's attribute occurs in a history: counted over a whole batch at once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from rankstream.features.columns.frame import Arguments, Frame
from rankstream.features.columns.layouts import (
    Block,
    Codes,
    Column,
    Lists,
    Numbers,
    Objects,
    Rows,
    Vocabulary,
    concatenated,
)
from rankstream.features.columns.types import ANY, FLOAT, DataType, Floats, Index, list_of
from rankstream.features.columns.values import to_texts
from rankstream.features.graph.nodes import Input, Node, Op, apply, require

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
        owner = lists.owner[inner.owner]
        lists = Lists(inner.items, np.bincount(owner, minlength=len(lists.lengths)), lists.absent, owner)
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
        gallery_rows, cells = arguments.index(1), len(gallery.lengths)
        if gallery_rows is None:
            gallery_rows = np.arange(arguments.size)
        listed, index = _holds_lists(probe, arguments.types[0]), arguments.index(0)
        if listed and index is not None and not arguments.step.input_scopes[0].per_action:
            counts = _members(_leaves(probe, arguments.types[0]), index, arguments.lists(1))
        elif listed:
            lists = _leaves(probe, arguments.types[0])
            lists = lists if index is None else lists.take(index)
            codes, gallery_codes, width = _common_codes(lists.items, gallery.items)
            rows, codes = np.divmod(np.unique(lists.owner * width + codes), width)
            each = _occurrences(
                gallery_rows[rows] * width + codes, gallery.owner * width + gallery_codes, cells * width
            )
            counts = np.bincount(rows, weights=each, minlength=arguments.size).astype(np.float64)
            counts[lists.absent] = np.nan
        else:
            codes, gallery_codes, width = _common_codes(probe, gallery.items)
            codes = arguments.aligned(0, codes)
            counts = _occurrences(gallery_rows * width + codes, gallery.owner * width + gallery_codes, cells * width)
            counts[codes == 0] = np.nan
        if np.count_nonzero(gallery.lengths) < len(gallery.lengths):
            counts[(gallery.lengths == 0)[gallery_rows]] = np.nan
        return Numbers(counts)


@dataclass(frozen=True)
class MatchShare(Op):
    """The op of `match_share`."""

    def run(self, arguments: Arguments) -> Column:
        return Numbers(arguments.floats(0) / arguments.aligned(1, arguments.column(1).lists().lengths))


@dataclass(frozen=True)
class MatchBlock(Op):
    """Each of some columns of a candidate's row against each of some shared histories in the same table.

    Its rows are the counts, by history and then by column, and after them the shares.
    """

    names: tuple[str, ...]

    def result_type(self, *inputs: DataType) -> DataType:
        return ANY

    def run(self, arguments: Arguments) -> Column:
        probe, frame = arguments.column(0), arguments.frame
        galleries = [arguments.column(position).lists() for position in range(1, len(arguments.types))]
        assert isinstance(probe, Rows)
        probes, sizes = probe.store.codes(self.names, probe.ids)
        items = [gallery.items for gallery in galleries if isinstance(gallery.items, Rows)]
        if any(rows.store is not probe.store for rows in items):
            return self._across_stores(arguments, probe, galleries)
        codes, _ = probe.store.codes(self.names, np.concatenate([rows.ids for rows in items]))
        return self._count(probes, codes, sizes, galleries, frame)

    def _across_stores(self, arguments: Arguments, probe: Rows, galleries: Sequence[Lists]) -> Column:
        """Lookups of two levels can straddle a trim of the cache, which renumbers the codes."""
        probes, codes, sizes = [], [], []
        for name in self.names:
            items = Objects(concatenated(gallery.items.field(name).objects() for gallery in galleries))
            probed, others, size = _common_codes(probe.field(name), items)
            probes.append(probed)
            codes.append(others)
            sizes.append(size)
        return self._count(np.array(probes), np.array(codes), sizes, galleries, arguments.frame)

    def _count(self, probes: Index, codes: Index, sizes: list[int], galleries: Sequence[Lists], frame: Frame) -> Column:
        # One cell for each history, request, column and code, in that order. A column's first is `None`.
        requests, width = len(frame.requests), sum(sizes)
        firsts = np.array([0, *accumulate(sizes[:-1])])[:, None]
        lengths = np.concatenate([gallery.lengths for gallery in galleries])
        starts = np.arange(0, len(lengths) * width, width)
        present = codes + firsts + starts.repeat(lengths)
        nones = starts.reshape(-1, 1, requests) + firsts
        wanted = nones.repeat(frame.counts, axis=2)
        wanted += probes
        count = _counter(present.ravel(), len(lengths) * width, wanted.size)

        block = np.empty((2, *wanted.shape))
        block[0] = count(wanted)
        if np.count_nonzero(probes) < probes.size:
            block[0][:, probes == 0] = np.nan
        known = (lengths.reshape(-1, 1, requests) - count(nones)).astype(np.float64)
        np.divide(block[0], known.repeat(frame.counts, axis=2), out=block[1])
        # A share is at most its count, and is NaN for an empty gallery, where the count must be too.
        np.maximum(block[0], block[1], out=block[0])
        return Block(block.reshape(2 * len(galleries) * len(sizes), len(frame.owner)))


def _members(probes: Lists, index: Index, galleries: Lists) -> Floats:
    """For a probe that many rows share: each gallery's items are looked up in it, so it is never copied."""
    codes, items, width = _common_codes(probes.items, galleries.items)
    present = np.unique(probes.owner * width + codes)
    found = _occurrences(index[galleries.owner] * width + items, present, len(probes.lengths) * width)
    counts = np.bincount(galleries.owner, found, len(index)).astype(np.float64)
    counts[probes.absent[index]] = np.nan
    return counts


def _common_codes(probe: Column, gallery: Column) -> tuple[Index, Index, int]:
    """Both columns as codes of one vocabulary, and its size. One table column is that already."""
    if not (isinstance(probe, Codes) and isinstance(gallery, Codes) and probe.vocabulary is gallery.vocabulary):
        vocabulary = Vocabulary()
        probe = vocabulary.encode(to_texts(probe.objects()))
        gallery = vocabulary.encode(to_texts(gallery.objects()))
    return probe.codes, gallery.codes, len(probe.vocabulary)


def _occurrences(wanted: Index, present: Index, cells: int) -> Floats:
    return _counter(present, cells, len(wanted))(wanted).astype(np.float64)


def _counter(present: Index, cells: int, questions: int) -> Callable[[Index], Index]:
    """A function that tells how often each of some cells occurs in `present`."""
    # Counting into cells beats sorting unless nearly all of them stay empty.
    if cells <= 64 * (questions + len(present)):
        return np.bincount(present, minlength=cells).take
    ordered = np.sort(present)
    return lambda wanted: ordered.searchsorted(wanted, "right") - ordered.searchsorted(wanted)
