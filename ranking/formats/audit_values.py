"""A batch's feature values, request by request, for its audits."""

from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from rankstream.features.columns.layouts import Codes, Vectors, object_array
from rankstream.features.columns.types import FLOAT, Array, Index, Scope
from rankstream.features.runtime.batch import FeatureBatch, Layout
from rankstream.ranking.formats.packing import FeaturePacker, packed_vectors

_packers: WeakKeyDictionary[Layout, tuple[FeaturePacker, list[str]]] = WeakKeyDictionary()


class AuditValues:
    """A batch's feature values for its audits. With `packed`, numbers come as ready MessagePack, which is faster."""

    def __init__(self, batch: FeatureBatch, packed: bool) -> None:
        layout, self._frame = batch.layout, batch.frame
        self._shared = {name: batch.values(name, Scope.SHARED) for name in layout.shared}
        self._packer: FeaturePacker | None
        self._packer, others = _packer_of(layout) if packed else (None, layout.per_action)
        self._numbers = self._packer.numbers.pack(batch.frame) if self._packer else np.empty(0)
        self._others: dict[str, Array | Vectors] = {}
        for name in others:
            column = batch.column(name)
            if isinstance(column, Codes):
                self._others[name] = column.vocabulary.mapped(object_array).take(column.codes)
            else:
                self._others[name] = (
                    column if packed and isinstance(column, Vectors) else object_array(batch.values(name))
                )
        self._rows = np.arange(batch.frame.size)

    def shared(self, request: int) -> dict[str, Any]:
        """The shared features of one request."""
        return {name: values[request] for name, values in self._shared.items()}

    def features(self, rows: slice | Index) -> Any:
        """The features of one request's actions: a dict, or with `packed` its MessagePack."""
        features: dict[str, Any]
        index, features = self._rows[rows], {}
        for name, values in self._others.items():
            features[name] = (
                packed_vectors(values.take(index)) if isinstance(values, Vectors) else values[rows].tolist()
            )
        return self._packer.pack(self._numbers, self._frame, index, features) if self._packer else features


def _packer_of(layout: Layout) -> tuple[FeaturePacker, list[str]]:
    """The packer of a layout's numerical features, and the names of its other features."""
    if layout not in _packers:
        numerical = [name for name in layout.per_action if layout.plan.steps[layout.plan.outputs[name]].type == FLOAT]
        _packers[layout] = FeaturePacker(layout.plan, numerical), [n for n in layout.per_action if n not in numerical]
    return _packers[layout]
