"""A batch's feature values, request by request, for its audits."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import msgspec
import numpy as np
import orjson

from rankstream.features.columns.layouts import Vectors, picked
from rankstream.features.columns.types import Index, Scope
from rankstream.features.runtime.batch import FeatureBatch, Layout
from rankstream.ranking.formats.packing import FeaturePacker, packed_vectors

_packers: WeakKeyDictionary[Layout, tuple[FeaturePacker, list[str]]] = WeakKeyDictionary()


class AuditValues:
    """A batch's feature values as Python objects."""

    def __init__(self, batch: FeatureBatch) -> None:
        self._batch = batch
        self._shared = {name: batch.values(name, Scope.SHARED) for name in batch.layout.shared}
        self._objects = {name: batch.values(name) for name in self._names_of_objects()}

    def shared(self, request: int) -> dict[str, Any]:
        """The shared features of one request."""
        return {name: values[request] for name, values in self._shared.items()}

    def features(self, rows: slice | Index) -> Any:
        """The features of one request's actions, as a dict of lists."""
        if isinstance(rows, slice):
            return {name: list(values[rows]) for name, values in self._objects.items()}
        return {name: picked(values, rows) for name, values in self._objects.items()}

    def _names_of_objects(self) -> Sequence[str]:
        return self._batch.layout.per_action


class _NumberValues(AuditValues):
    """The base of those that write the numerical features straight from one matrix."""

    def __init__(self, batch: FeatureBatch) -> None:
        self._packer, self._other_names = _packer_of(batch.layout)
        self._matrix = self._packer.matrix(batch.frame)
        super().__init__(batch)

    def _names_of_objects(self) -> Sequence[str]:
        return self._other_names


class PackedAuditValues(_NumberValues):
    """A batch's feature values, with those of a request's actions as ready MessagePack."""

    def _names_of_objects(self) -> Sequence[str]:
        return [name for name in self._other_names if not isinstance(self._batch.column(name), Vectors)]

    def features(self, rows: slice | Index) -> Any:
        others = super().features(rows)
        index = np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows
        for name in self._other_names:
            if name not in others:
                others[name] = packed_vectors(self._batch.column(name).take(index))
        return self._packer.pack(self._matrix, index, others)


class JsonAuditValues(_NumberValues):
    """A batch's feature values, with those of a request's actions as ready JSON."""

    def features(self, rows: slice | Index) -> Any:
        matrix = self._matrix[:, rows] if isinstance(rows, slice) else self._matrix.take(rows, 1)
        features: dict[str, Any] = dict.fromkeys(self._batch.layout.per_action)
        for name, place in self._packer.places.items():
            features[name] = matrix[place]
        for name, values in super().features(rows).items():
            features[name] = orjson.Fragment(msgspec.json.encode(values))
        return msgspec.Raw(orjson.dumps(features, option=orjson.OPT_SERIALIZE_NUMPY))


def _packer_of(layout: Layout) -> tuple[FeaturePacker, list[str]]:
    """The packer of a layout's numerical features, and the names of its other features."""
    if layout not in _packers:
        steps, outputs = layout.plan.steps, layout.plan.outputs
        numerical = [name for name in layout.per_action if steps[outputs[name]].type.kind == "float"]
        others = [name for name in layout.per_action if name not in numerical]
        _packers[layout] = FeaturePacker(layout.plan, numerical), others
    return _packers[layout]
