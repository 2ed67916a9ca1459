"""An index that finds the vectors with the greatest cosine to a query. It is one of Faiss's inverted files.

A small index compares the query with every vector. A large one divides the vectors into clusters, keeps a byte for each
of their numbers, and looks only at the clusters that are nearest to the query.
"""

import itertools
import math
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import msgspec
import numpy as np

from rankstream.features.columns.types import Array

_MOST_EXACT_NUMBERS, _LEAST_CLUSTERED_ROWS = 500_000, 2_000
_CLUSTERS_A_ROOT, _SEARCHED_CLUSTERS = 4, 256
"""An index has this many times the square root of its size in clusters, and a search looks at so many of them."""
_SAMPLES_A_CLUSTER, _CLUSTERING_ROUNDS = 40, 8
_ROWS_A_STEP = 20_000

KeyedVectors = Iterable[tuple[Any, Any]]
"""Distinct keys, each with its vector or `None`."""


class VectorIndex:
    """A thread-safe index of vectors by key. It leaves out a vector that is missing, incomplete or all zeros."""

    def __init__(self, index: Any, keys: Sequence[Any]) -> None:
        """A vector's number in Faiss's `index` is its key's position."""
        self._index, self._keys = index, list(keys)
        self._numbers: dict[Any, int] | None = None
        """The number of each key, which only an index that is updated needs."""
        self._built_size = len(keys)
        self._lock = threading.Lock()

    @classmethod
    def of(cls, length: int, rows: KeyedVectors) -> Self:
        """An index of these rows, whose vectors have this length."""
        keys, vectors = _usable(length, rows)
        index = _new_index(vectors)
        index.add(vectors)
        return cls(index, keys)

    @property
    def is_outgrown(self) -> bool:
        """Whether so many vectors have come since it was built that it should be built again."""
        return len(self._keys) > 2 * self._built_size + _LEAST_CLUSTERED_ROWS

    def update(self, rows: Sequence[tuple[Any, Any]]) -> None:
        """Give some keys these vectors."""
        import faiss

        keys, vectors = _usable(self._index.d, rows)
        with self._lock:
            if self._numbers is None:
                self._numbers = dict(zip(self._keys, itertools.count(), strict=False))
                self._index.set_direct_map_type(faiss.DirectMap.Hashtable)  # type: ignore[attr-defined]
            old_numbers = [self._numbers.pop(key) for key, _ in rows if key in self._numbers]
            self._index.remove_ids(np.array(old_numbers, np.int64))
            new_numbers = range(len(self._keys), len(self._keys) + len(keys))
            self._index.add_with_ids(vectors, np.array(new_numbers, np.int64))
            self._keys += keys
            self._numbers.update(zip(keys, new_numbers, strict=True))

    def search(self, vector: Array, count: int) -> list[Any]:
        """The keys of so many vectors that are nearest to one, the nearest first."""
        with self._lock:
            _, (numbers,) = self._index.search(vector[None], count)
        return list(map(self._keys.__getitem__, numbers[numbers >= 0].tolist()))

    def to_bytes(self) -> bytes:
        """Its form in a package."""
        import faiss

        return msgspec.msgpack.encode((self._keys, faiss.serialize_index(self._index).data))

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        """The index that `to_bytes` gave."""
        import faiss

        keys, serialized = msgspec.msgpack.decode(content, type=tuple[list[str], memoryview])
        return cls(faiss.deserialize_index(np.frombuffer(serialized, np.uint8)), keys)


def _new_index(vectors: Array) -> Any:
    """An empty index that suits these vectors."""
    import faiss

    size, length = vectors.shape
    if size < _LEAST_CLUSTERED_ROWS or vectors.size <= _MOST_EXACT_NUMBERS:
        index: Any = faiss.index_factory(length, "IVF1,Flat", faiss.METRIC_INNER_PRODUCT)
        index.quantizer.add(np.zeros((1, length), np.float32))
        index.is_trained = True
        return index
    clusters = min(_CLUSTERS_A_ROOT * math.isqrt(size), size // _SAMPLES_A_CLUSTER)
    index = faiss.index_factory(length, f"IVF{clusters},SQ8", faiss.METRIC_INNER_PRODUCT)
    index.cp.niter, index.nprobe = _CLUSTERING_ROUNDS, _SEARCHED_CLUSTERS
    index.train(vectors[np.random.default_rng(0).permutation(size)[: clusters * _SAMPLES_A_CLUSTER]])
    return index


def is_usable(vectors: Array) -> Array:
    """Whether each row of a matrix has a direction."""
    return np.asarray(np.isfinite(vectors).all(axis=1) & vectors.any(axis=1))


def _usable(length: int, rows: KeyedVectors) -> tuple[list[Any], Array]:
    """The keys that have a usable vector, and those vectors with a norm of 1."""
    keys, parts = list[Any](), [np.empty((0, length), np.float32)]
    for some in _in_steps(row for row in rows if row[1] is not None):
        vectors = np.array([vector for _, vector in some], np.float64).reshape(len(some), length)
        is_kept = is_usable(vectors)
        keys += itertools.compress((key for key, _ in some), is_kept)
        parts.append((vectors[is_kept] / np.linalg.norm(vectors[is_kept], axis=1, keepdims=True)).astype(np.float32))
    return keys, np.concatenate(parts)


def _in_steps(rows: Iterator[tuple[Any, Any]]) -> Iterator[list[tuple[Any, Any]]]:
    while some := list(itertools.islice(rows, _ROWS_A_STEP)):
        yield some
