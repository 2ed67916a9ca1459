"""A batch's feature values, request by request, for its audits."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import msgspec
import numpy as np
import orjson

from rankstream.features.columns.layouts import Codes, Vectors, object_array
from rankstream.features.columns.types import FLOAT, Array, Index, Scope
from rankstream.features.runtime.batch import FeatureBatch, Layout
from rankstream.ranking.formats.packing import FeaturePacker, packed_vectors

_packers: WeakKeyDictionary[Layout, tuple[FeaturePacker, list[str]]] = WeakKeyDictionary()


class AuditValues:
    """A batch's feature values as Python objects."""

    def __init__(self, batch: FeatureBatch) -> None:
        self._batch = batch
        self._shared = {name: batch.values(name, Scope.SHARED) for name in batch.layout.shared}
        self._objects = {name: _objects(batch, name) for name in self._names_of_objects()}

    def shared(self, request: int) -> dict[str, Any]:
        """The shared features of one request."""
        return {name: values[request] for name, values in self._shared.items()}

    def features(self, rows: slice | Index) -> Any:
        """The features of one request's actions, as a dict of lists."""
        return {name: values[rows].tolist() for name, values in self._objects.items()}

    def _names_of_objects(self) -> Sequence[str]:
        return self._batch.layout.per_action


class _NumberValues(AuditValues):
    """The base of those that write the numerical features straight from one array."""

    def __init__(self, batch: FeatureBatch) -> None:
        self._packer, self._other_names = _packer_of(batch.layout)
        self._numbers = self._packer.numbers.pack(batch.frame)
        super().__init__(batch)

    def _names_of_objects(self) -> Sequence[str]:
        return self._other_names


class PackedAuditValues(_NumberValues):
    """A batch's feature values, with those of a request's actions as ready MessagePack."""

    def _names_of_objects(self) -> Sequence[str]:
        return [name for name in self._other_names if not isinstance(self._batch.column(name), Vectors)]

    def features(self, rows: slice | Index) -> Any:
        batch, others = self._batch, {}
        index = np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows
        for name in self._other_names:
            column = batch.column(name)
            if isinstance(column, Vectors):
                others[name] = packed_vectors(column.take(index))
            else:
                others[name] = self._objects[name][rows].tolist()
        return self._packer.pack(self._numbers, batch.frame, index, others)


class JsonAuditValues(_NumberValues):
    """A batch's feature values, with those of a request's actions as ready JSON."""

    def features(self, rows: slice | Index) -> Any:
        frame, numbers = self._batch.frame, self._numbers
        starts = self._packer.numbers.places[:, :3] @ (frame.size, len(frame.requests), 1)
        index = np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows
        features: dict[str, Any] = dict.fromkeys(self._batch.layout.per_action)
        features.update(zip(self._packer.names, numbers.take(starts[:, None] + index), strict=True))
        for name, values in super().features(rows).items():
            features[name] = orjson.Fragment(msgspec.json.encode(values))
        return msgspec.Raw(orjson.dumps(features, option=orjson.OPT_SERIALIZE_NUMPY))


def _objects(batch: FeatureBatch, name: str) -> Array:
    column = batch.column(name)
    if isinstance(column, Codes):
        return column.vocabulary.mapped(object_array).take(column.codes)
    return object_array(batch.values(name))


def _packer_of(layout: Layout) -> tuple[FeaturePacker, list[str]]:
    """The packer of a layout's numerical features, and the names of its other features."""
    if layout not in _packers:
        steps, outputs = layout.plan.steps, layout.plan.outputs
        numerical = [name for name in layout.per_action if steps[outputs[name]].type == FLOAT]
        others = [name for name in layout.per_action if name not in numerical]
        _packers[layout] = FeaturePacker(layout.plan, numerical), others
    return _packers[layout]
