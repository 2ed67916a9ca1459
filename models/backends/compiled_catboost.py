"""A CatBoost model that the compiled walk scores."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from rankstream.features.columns.layouts import Rows, Vectors, bounds_of
from rankstream.features.columns.storage import VectorStorage
from rankstream.features.columns.types import Array, Floats, Index, Scope
from rankstream.features.graph.feature_types import FeatureSpec, FeatureType
from rankstream.features.runtime.batch import FeatureBatch, Layout
from rankstream.features.runtime.encoder import Encoder, HashingEncoder, ModelInput
from rankstream.features.runtime.row_memo import RowMemo
from rankstream.models.trees.cbm import EstimatedColumn, category_hash
from rankstream.models.trees.oblivious_trees import Ensemble, TreeWalk

_ROWS_AT_ONCE = 1_000
_NO_BINS = np.empty((0, 0), np.uint8)

LeavesOf = Callable[[ModelInput], Array]
"""A function that gives the library's own leaf in each tree, for each row."""


class CompiledModel:
    """The walk of one model. `names` lists its features of each kind, in the model's own order.

    Only the library knows how it turns a text or an embedding into numbers, so it is asked which of their splits hold.
    Where the feature depends on one table row alone, the answer is kept with that row.
    """

    def __init__(
        self,
        ensemble: Ensemble,
        estimated: Sequence[EstimatedColumn],
        names: Mapping[FeatureType, Sequence[str]],
        features: Sequence[FeatureSpec],
        leaves_of: LeavesOf,
    ) -> None:
        by_name = {feature.name: feature for feature in features}
        categorical = [by_name[name] for name in names["categorical"]]
        self.encoder = HashingEncoder([f for f in features if f.type != "categorical"] + categorical, category_hash)
        places = [self.encoder.number_names.index(name) for name in names["numerical"]]
        numbers = [column._replace(number=places[column.number]) for column in ensemble.numbers]
        self._walk = TreeWalk(ensemble._replace(numbers=numbers), len(self.encoder.number_names), len(categorical))
        self._library_encoder, self._leaves_of = Encoder(features), leaves_of
        self._estimated: dict[str, dict[int, Index]] = defaultdict(dict)
        """The trees and the levels of each estimated column's splits, by its feature and its number."""
        for number, ((kind, position), splits) in enumerate(estimated):
            self._estimated[names[kind][position]][number] = np.array(splits).T
        self._given = len(estimated)
        self._groups: WeakKeyDictionary[Layout, list[_Group]] = WeakKeyDictionary()

    def sums(self, batch: FeatureBatch, inputs: ModelInput) -> Floats:
        """The sum of each action row's leaves, with a row for each dimension. `inputs` are those of `encoder`."""
        given = self._estimated_bins(batch) if self._given else _NO_BINS
        return self._walk.sums(inputs.numbers.T, inputs.categories, given)

    def _estimated_bins(self, batch: FeatureBatch) -> Array:
        frame = batch.frame
        bins = np.empty((self._given, frame.size), np.uint8)
        for group in self._groups_of(batch):
            estimate = partial(self._estimate, batch, group)
            if group.anchor is not None and isinstance(rows := frame.column(group.anchor), Rows):
                found = group.memo.results(rows, estimate).vectors()
            else:
                found = estimate(np.arange(frame.sizes[group.scope])).matrix
            index = frame.spread(group.scope, Scope.ACTION)
            bins[group.columns] = (found if index is None else found[index]).T
        return bins

    def _groups_of(self, batch: FeatureBatch) -> list["_Group"]:
        if batch.layout not in self._groups:
            grouped: dict[tuple[int | None, Scope], list[str]] = defaultdict(list)
            for name in self._estimated:
                step = batch.plan.steps[batch.plan.outputs[name]]
                grouped[max(step.anchors, default=None), step.scope].append(name)
            self._groups[batch.layout] = groups = []
            for (anchor, scope), names in grouped.items():
                columns = np.array([number for name in names for number in self._estimated[name]])
                groups.append(
                    _Group(names, columns, scope, anchor, RowMemo(partial(VectorStorage, len(columns), np.uint8)))
                )
        return self._groups[batch.layout]

    def _estimate(self, batch: FeatureBatch, group: "_Group", rows: Index) -> Vectors:
        """The bins of a group's columns, for some rows of its scope."""
        splits = [places for name in group.names for places in self._estimated[name].values()]
        (trees, levels), starts = np.hstack(splits), bounds_of(np.array([places.shape[1] for places in splits]))[:-1]
        bins = np.empty((len(rows), len(splits)), np.uint8)
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            some = rows[start : start + _ROWS_AT_ONCE]
            numbers = np.zeros((len(some), len(self.encoder.number_names)), np.float32, order="F")
            leaves = self._leaves_of(
                self._library_encoder.library_input(batch, numbers, dict.fromkeys(group.names, some))
            )
            bins[start : start + len(some)] = np.add.reduceat((leaves[:, trees] >> levels) & 1, starts, axis=1)
        return Vectors(bins)


class _Group(NamedTuple):
    """Text and embedding features that vary together, so that the library is asked once for them all."""

    names: Sequence[str]
    columns: Index
    scope: Scope
    anchor: int | None
    """The lookup whose row alone determines them, if there is one."""
    memo: RowMemo
