"""A reader of CatBoost's model file, which gives its trees in the form that the compiled walk takes.

The file is `CBM1`, a FlatBuffers table of the trees and features, and then one such table for each statistic of
categories. The schemas are in CatBoost's `catboost/libs/model/flatbuffers`. Its JSON export cannot hold a model with
text.
"""

import struct
from collections.abc import Callable, Mapping, Sequence, Sized
from functools import partial
from typing import Any, NamedTuple

import flatbuffers
import numpy as np
from clickhouse_cityhash.cityhash import CityHash64

from rankstream.features.columns.types import Array, Index
from rankstream.features.graph.feature_types import FeatureType
from rankstream.models.trees.bins import MOST_BORDERS, Combination, NumberColumn
from rankstream.models.trees.category_hashes import Counted, categories_in
from rankstream.models.trees.oblivious_trees import MOST_LEVELS, Ensemble

_SCHEMAS = {
    "core": "version trees info parts",
    "trees": "dimension splits depths starts categories floats one_hots statistics leaves weights nodes node_leaves "
    "texts estimated",
    "float": "has_nans index flat_index borders name nan_treatment",
    "estimated": "source calcer local_index borders is_embedding",
    "one_hot": "index values",
    "statistic_feature": "statistic borders",
    "statistic": "base target_border prior_numerator prior_denominator shift scale",
    "base": "combination kind classifier",
    "combination": "categories float_splits one_hot_splits",
    "counts": "base slots counts denominator classes",
}
"""The fields of each table, in order, up to the last one that is read."""
_BORDERS, _BUCKETS, _COUNTER, _FREQUENCY = 0, 1, 4, 5
_NAN_IS_HIGHEST = 2
_SLOT = np.dtype([("hash", "<u8"), ("row", "<u4")])


class EstimatedColumn(NamedTuple):
    """A column that CatBoost estimates from a text or an embedding. Its bin is the number of its splits that hold."""

    source: tuple[FeatureType, int]
    """The kind of its feature, and that feature's place among those of its kind."""
    places: Sequence[tuple[int, int]]
    """A tree and a level at which each split occurs."""


def category_hash(category: bytes) -> int:
    """The number by which a model knows a category: the low half of its CityHash, with a sign."""
    return int((CityHash64(category) + 2**31) % 2**32 - 2**31)


def known_categories(content: bytes) -> dict[int, Callable[[str], bool]]:
    """Whether a model knows a category, for each feature that it splits on, by its place among its kind."""
    core_bytes, rest = _sized(memoryview(content)[4:])
    trees = _Table.root(core_bytes, "core").table("trees", "trees")
    counted = [
        Counted(categories, len(floats) + len(one_hots), counts.vector("slots", "u1").view(_SLOT)["hash"])
        for (categories, floats, one_hots, *_), counts in _count_tables(trees, rest).items()
    ]
    hashes = categories_in(counted)
    for one_hot in trees.tables("one_hots", "one_hot"):
        hashes.setdefault(one_hot.number("index", "<i", -1), set()).update(one_hot.vector("values", "<i4").tolist())
    return {place: partial(_has_category, of_feature) for place, of_feature in hashes.items()}


def _has_category(hashes: set[int], category: str) -> bool:
    return category_hash(category.encode()) in hashes


def _count_tables(trees: "_Table", rest: memoryview) -> dict[tuple[Any, ...], "_Table"]:
    """The counts behind each statistic of categories, by its identity."""
    tables = {}
    count, rest = (int.from_bytes(rest[:4], "little"), rest[4:]) if trees.has("statistics") else (0, rest)
    for _ in range(count):
        content, rest = _sized(rest)
        counts = _Table.root(content, "counts")
        tables[_identity(counts.table("base", "base"))] = counts
    return tables


def read_ensemble(content: bytes) -> tuple[Ensemble, list[EstimatedColumn]] | None:
    """A model's trees with the meaning of their `given` columns, or `None` if the walk does not cover them."""
    core_bytes, rest = _sized(memoryview(content)[4:])
    trees = _Table.root(core_bytes, "core").table("trees", "trees")
    depths = trees.vector("depths", "<i4").astype(np.intp)
    if trees.has("nodes") or depths.max(initial=0) > MOST_LEVELS:
        return None
    # CatBoost numbers its splits in the order of floats, estimated features, one-hot values and statistics.
    numbers, float_splits = list[NumberColumn](), dict[tuple[int, float], tuple[int, int]]()
    of_floats = list[tuple[int, int]]()
    for feature in trees.tables("floats", "float"):
        index, borders = feature.number("index", "<i", -1), feature.vector("borders", "<f4")
        is_highest = feature.number("has_nans", "<b") and feature.number("nan_treatment", "<b") == _NAN_IS_HIGHEST
        of_floats += (splits := _splits_from(len(numbers), borders))
        float_splits |= zip(((index, border) for border in borders.tolist()), splits, strict=True)
        numbers += [NumberColumn(index, part, bool(is_highest)) for part in _in_columns(borders)]
    one_hots = [
        (feature.number("index", "<i", -1), value)
        for feature in trees.tables("one_hots", "one_hot")
        for value in feature.vector("values", "<i4").tolist()
    ]
    of_one_hots = [(len(numbers) + position, 0) for position in range(len(one_hots))]
    known = float_splits, dict(zip(one_hots, of_one_hots, strict=True))
    statistics = _read_statistics(trees, rest, len(numbers) + len(one_hots), *known)
    if not statistics:
        return None
    combinations, of_statistics, first_given = statistics
    used = trees.vector("splits", "<i4")
    estimated, of_estimated = _read_estimated(trees, depths, used - len(of_floats), first_given)
    splits_by_number = np.array([*of_floats, *of_estimated, *of_one_hots, *of_statistics], np.intp).reshape(-1, 2)
    leaves = trees.vector("leaves", "<f8").reshape(-1, trees.number("dimension", "<i", 1)).T
    return Ensemble(numbers, one_hots, combinations, len(estimated), depths, splits_by_number[used], leaves), estimated


def _in_columns(borders: Array) -> list[Array]:
    return [borders[start : start + MOST_BORDERS] for start in range(0, len(borders), MOST_BORDERS)]


def _splits_from(column: int, borders: Sized) -> list[tuple[int, int]]:
    """The column and the threshold of each of a feature's borders."""
    return [(column + number // MOST_BORDERS, number % MOST_BORDERS) for number in range(len(borders))]


def _read_estimated(
    trees: "_Table", depths: Index, used: Index, column: int
) -> tuple[list[EstimatedColumn], list[tuple[int, int]]]:
    """`used` numbers the trees' splits from the first estimated one. A border that no tree uses gets no threshold."""
    levels = ((tree, level) for tree, depth in enumerate(depths.tolist()) for level in range(depth))
    places = dict(zip(used.tolist(), levels, strict=True))
    columns, splits = list[EstimatedColumn](), list[tuple[int, int]]()
    for feature in trees.tables("estimated", "estimated"):
        kind: FeatureType = "embedding" if feature.number("is_embedding", "<b") else "text"
        numbers = range(len(splits), len(splits) + len(feature.vector("borders", "<f4")))
        kept = np.array([number for number in numbers if number in places])
        thresholds = dict(zip(kept.tolist(), _splits_from(column + len(columns), kept), strict=True))
        splits += [thresholds.get(number, (0, 0)) for number in numbers]
        source = kind, feature.number("source", "<i", -1)
        columns += [EstimatedColumn(source, list(map(places.__getitem__, part.tolist()))) for part in _in_columns(kept)]
    return columns, splits


def _read_statistics(
    trees: "_Table",
    rest: memoryview,
    column: int,
    float_splits: Mapping[tuple[int, float], tuple[int, int]],
    one_hot_splits: Mapping[tuple[int, int], tuple[int, int]],
) -> tuple[list[Combination], list[tuple[int, int]], int] | None:
    """The combinations, the splits on their columns, and the number of the next column. Bins are worked out here."""
    features, tables = trees.tables("statistics", "statistic_feature"), _count_tables(trees, rest)
    combinations, splits = list[Combination](), list[tuple[int, int]]()
    for feature in features:
        statistic, borders = feature.table("statistic", "statistic"), feature.vector("borders", "<f4")
        counts = tables[identity := _identity(statistic.table("base", "base"))]
        categories, floats, one_hots, kind, _ = identity
        if kind not in (_BORDERS, _BUCKETS, _COUNTER, _FREQUENCY):
            return None
        slots, values = counts.vector("slots", "u1").view(_SLOT), _statistic(statistic, counts, kind)
        values = values[np.where(slots["hash"] == 2**64 - 1, len(values) - 1, slots["row"])]
        bins = (
            np.array([part.searchsorted(values) for part in _in_columns(borders)], np.uint8).reshape(-1, len(slots)).T
        )
        parts = [*map(float_splits.__getitem__, floats), *map(one_hot_splits.__getitem__, one_hots)]
        last = combinations[-1] if combinations else None
        if last and last[:2] == (categories, parts) and np.array_equal(last.hashes, slots["hash"]):
            combinations[-1] = last._replace(bins=np.hstack([last.bins, bins]))
        else:
            combinations.append(Combination(categories, parts, slots["hash"], bins))
        splits += _splits_from(column, borders)
        column += bins.shape[1]
    return combinations, splits, column


def _identity(base: "_Table") -> tuple[Any, ...]:
    combination = base.table("combination", "combination")
    fields = {"categories": "<i4", "float_splits": "<i4,<f4", "one_hot_splits": "<i4,<i4"}
    parts = (tuple(combination.vector(name, dtype).tolist()) for name, dtype in fields.items())
    return *parts, base.number("kind", "<b"), base.number("classifier", "<i")


def _statistic(statistic: "_Table", counts: "_Table", kind: int) -> Array:
    """The statistic of each row of the counts, and last that of an unknown combination, in CatBoost's precision."""
    width = 1 if kind in (_COUNTER, _FREQUENCY) else counts.number("classes", "<i")
    rows = np.vstack([counts.vector("counts", "u1").view("<i4").reshape(-1, width), np.zeros(width, np.int32)])
    if kind in (_COUNTER, _FREQUENCY):
        hits, trials = rows[:, 0], np.full(len(rows), counts.number("denominator", "<i"))
    else:
        border = statistic.number("target_border", "<i")
        hits, trials = rows[:, border] if kind == _BUCKETS else rows[:, border + 1 :].sum(axis=1), rows.sum(axis=1)
    defaults = {"prior_numerator": 0, "prior_denominator": 1, "shift": 0, "scale": 1}
    above, below, shift, scale = (np.float32(statistic.number(name, "<f", value)) for name, value in defaults.items())
    values: Array = ((hits.astype(np.float32) + above) / (trials.astype(np.float32) + below) + shift) * scale
    return values


def _sized(content: memoryview) -> tuple[memoryview, memoryview]:
    """The part that a length introduces, and what follows it."""
    end = 4 + int.from_bytes(content[:4], "little")
    return content[4:end], content[end:]


class _Table:
    """A FlatBuffers table, whose fields are read by the names in `_SCHEMAS`."""

    def __init__(self, content: memoryview, position: int, schema: str) -> None:
        self._content, self._table = content, flatbuffers.table.Table(content, position)
        self._names = _SCHEMAS[schema].split()

    @staticmethod
    def root(content: memoryview, schema: str) -> "_Table":
        return _Table(content, int.from_bytes(content[:4], "little"), schema)

    def has(self, name: str) -> bool:
        return bool(self._offset(name) and self._table.VectorLen(self._offset(name)))

    def number(self, name: str, form: str, default: int = 0) -> Any:
        offset = self._offset(name)
        return struct.unpack_from(form, self._content, self._table.Pos + offset)[0] if offset else default

    def vector(self, name: str, dtype: str) -> Array:
        if not self.has(name):
            return np.empty(0, dtype)
        offset = self._offset(name)
        return np.frombuffer(self._content, dtype, self._table.VectorLen(offset), self._table.Vector(offset))

    def table(self, name: str, schema: str) -> "_Table":
        return _Table(self._content, self._table.Indirect(self._table.Pos + self._offset(name)), schema)

    def tables(self, name: str, schema: str) -> list["_Table"]:
        start, count = (
            (self._table.Vector(self._offset(name)), len(self.vector(name, "<u4"))) if self.has(name) else (0, 0)
        )
        return [_Table(self._content, self._table.Indirect(start + 4 * number), schema) for number in range(count)]

    def _offset(self, name: str) -> int:
        return int(self._table.Offset(4 + 2 * self._names.index(name)))
