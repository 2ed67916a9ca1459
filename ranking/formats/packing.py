"""MessagePack that kernels write from a batch's columns, with no Python object for each action."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from rankstream.features.columns.frame import Frame
from rankstream.features.columns.layouts import Column, bounds_of
from rankstream.features.columns.message_pack import read_value, skip_value
from rankstream.features.columns.types import Array, Floats, Index
from rankstream.features.compiler.plan import Plan
from rankstream.features.kernels import (
    Bytes,
    DoubleMatrix,
    Doubles,
    Flags,
    Integers,
    Out,
    SingleMatrix,
    kernel,
    subroutine,
)
from rankstream.features.runtime.batch import NumberPacker

_encode = msgspec.msgpack.Encoder().encode
_ID, _SCORE, _PROBABILITY = (np.frombuffer(_encode(name), np.uint8) for name in ("id", "score", "probability"))
_NO_CHANCES = np.empty(0)


def packed_ranking(ids: bytes, order: Index, scores: Floats, chances: Sequence[float]) -> msgspec.Raw:
    """A response's `ranking`. `order` holds positions in the array `ids` and in `scores`."""
    assert len(chances) in (0, len(order))
    out = np.empty(5 + len(ids) + 48 * len(order), np.uint8)
    size = _write_ranking(ids, order, scores, np.array(chances) if chances else _NO_CHANCES, out)
    assert size
    return msgspec.Raw(out.data[:size])


def packed_numbers(values: Floats) -> msgspec.Raw:
    """An array of these numbers."""
    out = np.empty(5 + 9 * len(values), np.uint8)
    return msgspec.Raw(out.data[: _write_numbers(values, out)])


def packed_counts(matrix: Array) -> msgspec.Raw:
    """An array with each row of a matrix of integers or of floats."""
    out = np.empty(5 + len(matrix) * (5 + 9 * matrix.shape[1]), np.uint8)
    size = _write_counts(matrix.astype(np.float64), matrix.dtype.kind == "i", out)
    return msgspec.Raw(out.data[:size])


class FeaturePacker:
    """A writer of an audit's `features`, for the columns of numbers that it is made for and any others after them."""

    def __init__(self, plan: Plan, names: Sequence[str]) -> None:
        self._numbers = NumberPacker(plan, names)
        self._places = self._numbers.places[:, 0].copy()
        self.places = dict(zip(names, self._places.tolist(), strict=True))
        """The row of each of those columns in a `matrix`."""
        keys = list(map(_encode, names))
        self._keys, self._key_bounds = b"".join(keys), bounds_of(np.array(list(map(len, keys)), np.intp))

    def matrix(self, frame: Frame) -> Floats:
        """A matrix with the numbers of a batch, which has a column for each action row."""
        return self._numbers.pack(frame).reshape(self._numbers.action_columns, frame.size)

    def pack(self, matrix: Floats, rows: Index, others: Mapping[str, Any]) -> msgspec.Raw:
        """The map of these action rows."""
        rest = _encode(others)
        out = np.empty(len(self._keys) + len(self._places) * (5 + 9 * len(rows)) + len(rest) + 5, np.uint8)
        size = _write_features(self._keys, self._key_bounds, matrix, self._places, rows, len(others), rest, out)
        return msgspec.Raw(out.data[:size])


def packed_vectors(vectors: Column) -> msgspec.Raw:
    """An array with each vector, or with null where it is missing."""
    matrix = vectors.vectors()
    out = np.empty(5 + len(matrix) * 5 * (1 + matrix.shape[1]), np.uint8)
    return msgspec.Raw(out.data[: _write_vectors(matrix, vectors.missing(), out)])


@subroutine
def _put(out: Array, at: int, tag: int, bits: Any, width: int) -> int:
    """Write a tag and a big-endian number, and return the next position."""
    start = np.uint64(at)
    out[start] = tag
    for byte in range(width):
        out[start + np.uint64(1 + byte)] = np.uint64(bits) >> np.uint64(8 * (width - 1 - byte))
    return at + 1 + width


@subroutine
def _put_header(out: Array, at: int, count: int, is_map: bool) -> int:
    if count < 16:
        return _put(out, at, (0x80 if is_map else 0x90) | count, 0, 0)
    return _put(out, at, 0xDC + 2 * is_map, count, 2) if count < 2**16 else _put(out, at, 0xDD + 2 * is_map, count, 4)


@subroutine
def _put_double(out: Array, at: int, value: float) -> int:
    return _put(out, at, 0xCB, np.float64(value).view(np.uint64), 8)


@subroutine
def _copy(out: Array, at: int, source: Any, start: int, end: int) -> int:
    for offset in range(end - start):
        out[np.uint64(at + offset)] = source[np.uint64(start + offset)]
    return at + end - start


@kernel
def _write_ranking(ids: bytes, order: Integers, scores: Doubles, chances: Doubles, out: Out[Bytes]) -> int:
    """It returns the size, or 0 if there is not an id for each score."""
    starts = np.empty(len(scores) + 1, np.int64)
    _, count, starts[0] = read_value(ids, 0)
    for action in range(len(scores)):
        starts[action + 1] = skip_value(ids, starts[action])
    if count != len(scores) or starts[-1] != len(ids):
        return 0
    at = _put_header(out, 0, len(order), False)
    for entry, action in enumerate(order):
        at = _copy(out, _put_header(out, at, 3 if len(chances) else 2, True), _ID, 0, len(_ID))
        at = _copy(out, at, ids, starts[action], starts[action + 1])
        at = _put_double(out, _copy(out, at, _SCORE, 0, len(_SCORE)), scores[action])
        if len(chances):
            at = _put_double(out, _copy(out, at, _PROBABILITY, 0, len(_PROBABILITY)), chances[entry])
    return at


@kernel
def _write_features(
    keys: bytes, key_bounds: Integers, matrix: DoubleMatrix, places: Integers,
    rows: Integers, others: int, rest: bytes, out: Out[Bytes],
) -> int:  # fmt: skip
    """`rest` is a map of so many `others`, whose entries follow those of the numbers. It returns the size."""
    at = _put_header(out, 0, len(places) + others, True)
    for column in range(len(places)):
        numbers = matrix[places[column]]
        at = _put_header(out, _copy(out, at, keys, key_bounds[column], key_bounds[column + 1]), len(rows), False)
        for row in rows:
            value = numbers[np.uint64(row)]
            at = _put_double(out, at, value) if np.isfinite(value) else _put(out, at, 0xC0, 0, 0)
    return _copy(out, at, rest, read_value(rest, 0)[2], len(rest))


@kernel
def _write_numbers(values: Doubles, out: Out[Bytes]) -> int:
    at = _put_header(out, 0, len(values), False)
    for value in values:
        at = _put_double(out, at, value)
    return at


@kernel
def _write_counts(matrix: DoubleMatrix, are_whole: bool, out: Out[Bytes]) -> int:
    at = _put_header(out, 0, len(matrix), False)
    for row in range(len(matrix)):
        at = _put_header(out, at, matrix.shape[1], False)
        for column in range(matrix.shape[1]):
            count = matrix[row, column]
            if not are_whole:
                at = _put_double(out, at, count)
            elif 0 <= count < 128:
                at = _put(out, at, int(count), 0, 0)
            elif 0 <= count < 2**16:
                at = _put(out, at, 0xCD, int(count), 2)
            else:
                at = _put(out, at, 0xD3, int(count), 8)
    return at


@kernel
def _write_vectors(matrix: SingleMatrix, missing: Flags, out: Out[Bytes]) -> int:
    at = _put_header(out, 0, len(matrix), False)
    for row in range(len(matrix)):
        at = _put(out, at, 0xC0, 0, 0) if missing[row] else _put_header(out, at, matrix.shape[1], False)
        for item in range(0 if missing[row] else matrix.shape[1]):
            at = _put(out, at, 0xCA, np.float32(matrix[row, item]).view(np.uint32), 4)
    return at
