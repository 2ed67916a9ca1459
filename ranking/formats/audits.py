"""A batch's feature values, request by request, and audits that are too large for one message."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any
from weakref import WeakKeyDictionary

import msgspec
import numpy as np

from rankstream.features.columns.layouts import Codes, Vectors, concatenated, object_array
from rankstream.features.columns.types import FLOAT, Array, Index, Scope
from rankstream.features.graph.counters import Reading
from rankstream.features.runtime.batch import FeatureBatch, Layout
from rankstream.features.runtime.live_tables import TableReading
from rankstream.ranking.formats.codec import Codec
from rankstream.ranking.formats.msgpack_codec import MSGPACK
from rankstream.ranking.formats.packing import FeaturePacker, packed_vectors
from rankstream.ranking.messages.responses import Audit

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


def encode_audit(audit: Audit, codec: Codec, max_bytes: int) -> list[bytes]:
    """One message, or numbered parts that each hold some of the actions."""
    encoded = [codec.encode(audit)]
    if len(encoded[0]) <= max_bytes:
        return encoded
    if codec is MSGPACK:
        audit = msgspec.msgpack.decode(encoded[0], type=Audit)  # Packed values cannot be sliced.
    count = len(audit.actions)
    while (largest := max(map(len, encoded))) > max_bytes and len(encoded) < count:
        parts = min(count, len(encoded) * (largest // max_bytes + 1))
        bounds = pairwise(count * part // parts for part in range(parts + 1))
        encoded = [
            codec.encode(
                msgspec.structs.replace(
                    audit,
                    actions=audit.actions[start:end],
                    shared={} if part else audit.shared,
                    features={name: values[start:end] for name, values in audit.features.items()},
                    scores=audit.scores[start:end],
                    counters=audit.counters
                    and {name: _share(reading, part, parts) for name, reading in audit.counters.items()},
                    tables=audit.tables
                    and {
                        name: TableReading(r.versions[part::parts], r.unknown[part::parts])
                        for name, r in audit.tables.items()
                    },
                    part=part,
                    parts=parts,
                ),
            )
            for part, (start, end) in enumerate(bounds)
        ]
    return encoded


def _share(reading: Reading, part: int, parts: int) -> Reading:
    rows = slice(len(reading.keys) * part // parts, len(reading.keys) * (part + 1) // parts)
    return Reading(reading.keys[rows], reading.rows[rows])


def _whole(readings: Sequence[Reading]) -> Reading:
    return Reading(
        [key for reading in readings for key in reading.keys], [row for reading in readings for row in reading.rows]
    )


def _all_versions(readings: Sequence[TableReading]) -> TableReading:
    return TableReading(concatenated(r.versions for r in readings), concatenated(r.unknown for r in readings))


def join_audit(parts: Sequence[Audit]) -> Audit:
    """The inverse of `encode_audit`'s split, from all the parts in any order."""
    parts = sorted(parts, key=lambda audit: audit.part or 0)
    counters = [part.counters for part in parts if part.counters]
    tables = [part.tables for part in parts if part.tables]
    return msgspec.structs.replace(
        parts[0],
        tables={name: _all_versions([table[name] for table in tables]) for name in tables[0]} if tables else None,
        counters={name: _whole([counter[name] for counter in counters]) for name in counters[0]} if counters else None,
        actions=[action for part in parts for action in part.actions],
        features={name: [value for part in parts for value in part.features[name]] for name in parts[0].features},
        scores=[score for part in parts for score in part.scores],
        part=None,
        parts=None,
    )
