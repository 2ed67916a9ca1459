"""A batch's feature values, request by request, and audits that are too large for one message."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any

import msgpack
import msgspec
import numpy as np

from rankstream.features.columns.layouts import Block, Numbers, Vectors, floats_or_none
from rankstream.features.columns.types import Array, Index, Scope
from rankstream.features.graph.counters import Reading
from rankstream.features.runtime.batch import FeatureBatch
from rankstream.models.wire.codec import Codec
from rankstream.models.wire.messages import Audit
from rankstream.models.wire.msgpack_codec import MSGPACK

_DOUBLE = np.dtype([("tag", "u1"), ("value", ">f8")])
_SINGLE = np.dtype([("tag", "u1"), ("value", ">f4")])


@lru_cache(256)
def _array_of(size: int, form: np.dtype[Any]) -> tuple[bytes, np.dtype[Any], np.dtype[Any]]:
    """A MessagePack array of zeros, its type as a header and items, and its type as plain bytes."""
    header = bytes(msgpack.Packer().pack_array_header(size))
    tag = b"\xcb" if form is _DOUBLE else b"\xca"
    zeros = header + tag.ljust(form.itemsize, b"\0") * size
    return zeros, np.dtype([("header", f"V{len(header)}"), ("items", form, (size,))]), np.dtype(f"V{len(zeros)}")


def _packed_rows(numbers: Array, form: np.dtype[Any]) -> Iterator[msgspec.Raw]:
    """Each row as a MessagePack array."""
    zeros, parts, whole = _array_of(numbers.shape[1], form)
    packed = np.frombuffer(bytearray(zeros) * len(numbers), parts)
    packed["items"]["value"] = numbers
    return map(msgspec.Raw, packed.view(whole).tolist())


class AuditValues:
    """A batch's feature values for its audits. With `packed`, numbers come as ready MessagePack, which is faster."""

    def __init__(self, batch: FeatureBatch, packed: bool) -> None:
        layout, frame = batch.layout, batch.frame
        self._names = layout.per_action
        self._shared = {name: batch.values(name, Scope.SHARED) for name in layout.shared}
        self._plain: dict[str, Sequence[Any]] = {}
        self._vectors: dict[str, Vectors] = {}
        self._number_names: list[str] = []
        matrices = [np.empty((0, len(frame.owner)))]
        for step_id, rows in layout.blocks.items() if packed else ():
            block = frame.column(step_id)
            if isinstance(block, Block) and layout.plan.steps[step_id].scope.per_action:
                self._number_names += rows
                whole = list(rows.values()) == list(range(len(block.matrix)))
                matrices.append(block.matrix if whole else block.matrix[list(rows.values())])
        for name in (name for name in self._names if name in layout.single) if packed else self._names:
            column = batch.column(name)
            if packed and isinstance(column, Numbers):
                self._number_names.append(name)
                matrices.append(column.values[None])
            elif packed and isinstance(column, Vectors):
                self._vectors[name] = column
            else:
                self._plain[name] = batch.values(name)
        self._numbers = np.concatenate(matrices)
        self._finite = np.isfinite(self._numbers)

    def shared(self, request: int) -> dict[str, Any]:
        """The shared features of one request."""
        return {name: values[request] for name, values in self._shared.items()}

    def features(self, rows: slice | Index) -> dict[str, Any]:
        """The features of one request's actions."""
        features: dict[str, Any] = dict.fromkeys(self._names)
        for name, values in self._plain.items():
            features[name] = values[rows] if isinstance(rows, slice) else [values[row] for row in rows.tolist()]
        numbers, finite = self._numbers[:, rows], self._finite[:, rows]
        size = numbers.shape[1]
        features.update(zip(self._number_names, _packed_rows(numbers, _DOUBLE), strict=True))
        for row, count in enumerate(np.add.reduce(finite.view(np.uint8), 1, np.uint32).tolist()):
            if count < size:
                listed = floats_or_none(numbers[row], ~finite[row]) if count else [None] * size
                features[self._number_names[row]] = listed
        for name, column in self._vectors.items():
            vectors = Vectors(column.matrix[rows])
            pairs = zip(_packed_rows(vectors.matrix, _SINGLE), vectors.missing().tolist(), strict=True)
            features[name] = [None if missing else row for row, missing in pairs]
        return features


def encode_audit(audit: Audit, codec: Codec, max_bytes: int) -> list[bytes]:
    """One message, or numbered parts that each hold some of the actions."""
    encoded = [codec.encode(audit)]
    count = len(audit.actions)
    if len(encoded[0]) > max_bytes and codec is MSGPACK:
        audit = msgspec.msgpack.decode(encoded[0], type=Audit)  # Packed values cannot be sliced.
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


def join_audit(parts: Sequence[Audit]) -> Audit:
    """The inverse of `encode_audit`'s split, from all the parts in any order."""
    parts = sorted(parts, key=lambda audit: audit.part or 0)
    counters = [part.counters for part in parts if part.counters]
    return msgspec.structs.replace(
        parts[0],
        counters={name: _whole([counter[name] for counter in counters]) for name in counters[0]} if counters else None,
        actions=[action for part in parts for action in part.actions],
        features={name: [value for part in parts for value in part.features[name]] for name in parts[0].features},
        scores=[score for part in parts for score in part.scores],
        part=None,
        parts=None,
    )
