"""An index that finds the vectors with the greatest cosine to a query. It is USearch's HNSW graph."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from itertools import count, islice
from typing import Any, Self

import msgspec
import numpy as np

from rankstream.features.columns.types import Array

_LEAST_EXPANSION = 128
"""How many vectors a search keeps in view. More find the true neighbours more often, and take longer."""
_ROWS_A_STEP = 20_000
_MOST_BYTES, _LINK_BYTES = 480 * 2**20, 170
_PRECISIONS = {"f32": 4, "f16": 2, "i8": 1}

KeyedVectors = Iterable[tuple[Any, Any]]
"""Keys, each with its vector or `None`."""


class VectorIndex:
    """A thread-safe index of vectors by key. It leaves out a vector that is missing, incomplete or all zeros."""

    def __init__(self, size: int, precision: str = "f32") -> None:
        from usearch.index import Index

        self._size = size
        self._index = Index(ndim=size, metric="cos", dtype=precision, expansion_search=_LEAST_EXPANSION)
        self._numbers: dict[Any, int] = {}
        self._keys: dict[int, Any] = {}
        self._unused_numbers = count()
        self._lock = threading.Lock()

    @classmethod
    def of(cls, size: int, rows: KeyedVectors) -> Self:
        """An index of these rows, in the greatest precision at which it fits into a package."""
        parts = list(_usable_parts(size, rows))
        rows_count = sum(len(keys) for keys, _ in parts)
        fitting = (
            name for name, width in _PRECISIONS.items() if rows_count * (width * size + _LINK_BYTES) < _MOST_BYTES
        )
        index = cls(size, next(fitting, "i8"))
        for keys, vectors in parts:
            index._add(keys, vectors)
        return index

    def update(self, rows: Sequence[tuple[Any, Any]]) -> None:
        """Give some distinct keys these vectors."""
        with self._lock:
            changed = [(key, vector) for key, vector in rows if not self._holds(key, vector)]
            for key, _ in changed:
                if key in self._numbers:
                    number = self._numbers.pop(key)
                    self._index.remove(number)
                    del self._keys[number]
            for keys, vectors in _usable_parts(self._size, changed):
                self._add(keys, vectors)

    def keys(self) -> list[Any]:
        """The keys that have a vector."""
        return list(self._numbers)

    def search(self, vector: Array, wanted: int) -> list[Any]:
        """The keys of so many vectors that are nearest to one, the nearest first."""
        with self._lock:
            numbers = self._index.search(vector, wanted, threads=1).keys.tolist() if len(self._index) else []
            return list(map(self._keys.__getitem__, numbers))

    def to_bytes(self) -> bytes:
        """Its form in a package."""
        return msgspec.msgpack.encode((self._size, self._keys, self._index.save()))

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        """The index that `to_bytes` gave, which can only be searched."""
        size, keys, graph = msgspec.msgpack.decode(content, type=tuple[int, dict[int, str], memoryview])
        index = cls(size)
        index._keys = keys
        if keys:
            index._index.load(graph)
            index._index.expansion_search = _LEAST_EXPANSION  # type: ignore[misc]
        return index

    def _add(self, keys: Sequence[Any], vectors: Array) -> None:
        """With one thread, the same rows always give the same graph."""
        numbers = list(islice(self._unused_numbers, len(keys)))
        self._index.add(np.array(numbers, np.uint64), vectors, threads=1)
        self._numbers.update(zip(keys, numbers, strict=True))
        self._keys.update(zip(numbers, keys, strict=True))

    def _holds(self, key: Any, vector: Array | None) -> bool:
        held = self._index.get(self._numbers[key]) if key in self._numbers else None
        return held is None if vector is None else held is not None and np.array_equal(np.asarray(held), vector)


def is_usable(vectors: Array) -> Array:
    """Whether each row of a matrix has a direction."""
    return np.asarray(np.isfinite(vectors).all(axis=1) & vectors.any(axis=1))


def _usable_parts(size: int, rows: KeyedVectors) -> Iterator[tuple[list[Any], Array]]:
    present = (row for row in rows if row[1] is not None)
    while some := list(islice(present, _ROWS_A_STEP)):
        vectors = np.array([vector for _, vector in some], np.float32).reshape(len(some), size)
        kept = np.flatnonzero(is_usable(vectors))
        if len(kept):
            yield [some[position][0] for position in kept.tolist()], vectors[kept]
