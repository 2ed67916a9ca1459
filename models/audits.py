"""A batch's feature values, request by request, and audits that are too large for one message."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import msgpack
import msgspec
import numpy as np

from rankstream.features.columns import Numbers, Vectors, floats_or_none
from rankstream.features.datatypes import Array, Scope
from rankstream.features.evaluator import Batch
from rankstream.models.codec import Decoder, encode
from rankstream.models.messages import Audit

_DOUBLE = np.dtype([("tag", "u1"), ("value", ">f8")])
_SINGLE = np.dtype([("tag", "u1"), ("value", ">f4")])
_NIL = msgpack.packb(None)
_audits = Decoder(Audit)


def _array_header(size: int) -> bytes:
    return bytes(msgpack.Packer().pack_array_header(size))


def _packed(values: Array, form: np.dtype[Any]) -> Array:
    """Each number as MessagePack writes it."""
    packed = np.empty(values.shape, form)
    packed["tag"], packed["value"] = 0xCB if form is _DOUBLE else 0xCA, values
    return packed


class AuditValues:
    """With `packed`, numbers come as ready MessagePack: an audit has thousands, and Python floats are slow."""

    def __init__(self, batch: Batch, packed: bool) -> None:
        self._batch = batch
        self._shared = {n: batch.values(n, Scope.SHARED) for n in batch.names if not batch.scope(n).per_action}
        self._names = [name for name in batch.names if name not in self._shared]
        columns = {name: batch.column(name) for name in self._names if packed}
        numbers = {name: column.values for name, column in columns.items() if isinstance(column, Numbers)}
        self._vectors = {name: column for name, column in columns.items() if isinstance(column, Vectors)}
        self._plain = {n: batch.values(n) for n in self._names if n not in numbers and n not in self._vectors}
        self._number_names = list(numbers)
        self._numbers = np.array(list(numbers.values())).reshape(len(numbers), len(batch.frame.owner))

    def shared(self, request: int) -> dict[str, Any]:
        return {name: values[request] for name, values in self._shared.items()}

    def features(self, request: int) -> dict[str, Any]:
        start, end = self._batch.frame.bounds[request : request + 2]
        features: dict[str, Any] = dict.fromkeys(self._names)
        for name, values in self._plain.items():
            features[name] = values[start:end]
        if self._number_names:
            rows = _packed_rows(self._numbers[:, start:end])
            features.update(zip(self._number_names, map(msgspec.Raw, rows), strict=True))
        for name, column in self._vectors.items():
            own = Vectors(column.matrix[start:end])
            header = _array_header(own.matrix.shape[1])
            pairs = zip(_packed(own.matrix, _SINGLE), own.missing().tolist(), strict=True)
            features[name] = [None if missing else msgspec.Raw(header + row.tobytes()) for row, missing in pairs]
        return features


def _packed_rows(numbers: Array) -> list[bytes]:
    """Each row as a MessagePack array, with nil where a number is not finite."""
    size, finite = numbers.shape[1], np.isfinite(numbers)
    header, content, width = _array_header(size), _packed(numbers, _DOUBLE), size * _DOUBLE.itemsize
    whole = content.tobytes()
    rows = []
    for row, count in enumerate(finite.sum(axis=1).tolist()):
        if count == size:
            rows.append(header + whole[row * width : (row + 1) * width])
        elif count:
            rows.append(encode(floats_or_none(numbers[row], ~finite[row])))
        else:
            rows.append(header + _NIL * size)
    return rows


def encode_audit(audit: Audit, as_json: bool, max_bytes: int) -> list[bytes]:
    """One message, or numbered parts that each hold some of the actions."""
    encoded = [encode(audit, as_json)]
    count = len(audit.actions)
    if len(encoded[0]) > max_bytes:
        audit = _audits.decode(encoded[0])  # Packed values cannot be sliced.
    while (largest := max(map(len, encoded))) > max_bytes and len(encoded) < count:
        parts = min(count, len(encoded) * (largest // max_bytes + 1))
        bounds = pairwise(count * part // parts for part in range(parts + 1))
        encoded = [
            encode(
                msgspec.structs.replace(
                    audit,
                    actions=audit.actions[start:end],
                    shared={} if part else audit.shared,
                    features={name: values[start:end] for name, values in audit.features.items()},
                    scores=audit.scores[start:end],
                    part=part,
                    parts=parts,
                ),
                as_json,
            )
            for part, (start, end) in enumerate(bounds)
        ]
    return encoded


def join_audit(parts: Sequence[Audit]) -> Audit:
    """The inverse of `encode_audit`'s split, from all the parts in any order."""
    parts = sorted(parts, key=lambda audit: audit.part or 0)
    return msgspec.structs.replace(
        parts[0],
        actions=[action for part in parts for action in part.actions],
        features={name: [value for part in parts for value in part.features[name]] for name in parts[0].features},
        scores=[score for part in parts for score in part.scores],
        part=None,
        parts=None,
    )
