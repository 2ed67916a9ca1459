"""An index that finds the vectors with the greatest cosine to a query, with Faiss.

A small index compares the query with every vector. A large one divides the vectors into clusters, and scans the nearest
clusters at two bits for each number. It then compares the best of those again, at a byte for each number.
"""

import itertools
import math
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import msgspec
import numpy as np

from rankstream.features.columns.layouts import picked
from rankstream.features.columns.types import Array

_MOST_EXACT_NUMBERS, _LEAST_CLUSTERED_ROWS = 500_000, 2_000
_CLUSTERS_A_ROOT, _SEARCHED_CLUSTERS = 4, 256
"""An index has this many times the square root of its size in clusters, and a search looks at so many of them."""
_SAMPLES_A_CLUSTER, _CLUSTERING_ROUNDS = 40, 8
_COMPARED_AGAIN = 8
"""How many vectors are compared again, for each one that is wanted."""
_ROWS_A_STEP = 20_000

KeyedVectors = Iterable[tuple[Any, Any]]
"""Distinct keys, each with its vector or `None`."""


class VectorIndex:
    """A thread-safe index of vectors by key. It leaves out a vector that is missing, incomplete or all zeros."""

    def __init__(self, index: Any, length: int, keys: Sequence[Any] = ()) -> None:
        self._index, self._length, self._built_size = index, length, len(keys)
        self._keys = list(keys)
        """The key of each vector in Faiss's `index`, or `None` where that has been replaced."""
        self._held: dict[Any, tuple[int, int]] = {}
        """The position of each key's vector, and its hash. An index from a package, which never changes, has none."""
        self._lock = threading.Lock()

    @classmethod
    def of(cls, length: int, rows: KeyedVectors) -> Self:
        """An index of these rows, whose vectors have this length."""
        keys, vectors = _usable(length, rows)
        index = cls(_new_index(vectors), length)
        index._add(keys, vectors)
        index._built_size = len(keys)
        return index

    @property
    def is_outgrown(self) -> bool:
        """Whether so many vectors have come since it was built that it should be built again."""
        return len(self._keys) > 2 * self._built_size + _LEAST_CLUSTERED_ROWS

    def update(self, rows: Sequence[tuple[Any, Any]]) -> None:
        """Give some keys these vectors."""
        keys, vectors = _usable(self._length, rows)
        hashes = dict(zip(keys, map(_hash, vectors), strict=True))
        with self._lock:
            for key, _ in rows:
                if key in self._held and self._held[key][1] != hashes.get(key):
                    position, _ = self._held.pop(key)
                    self._keys[position] = None
            is_new = [key not in self._held for key in keys]
            self._add(list(itertools.compress(keys, is_new)), vectors[is_new])

    def search(self, vector: Array, count: int) -> list[Any]:
        """The keys of so many vectors that are nearest to one, the nearest first."""
        query, asked = np.zeros((1, self._index.d), np.float32), count
        query[0, : len(vector)] = vector / np.abs(vector).max()
        with self._lock:
            while True:
                _, (positions,) = self._index.search(query, asked)
                found = picked(self._keys, positions[positions >= 0])
                keys = [key for key in found if key is not None]
                if len(keys) >= count or len(found) < asked:
                    return keys[:count]
                asked *= 2

    def _add(self, keys: Sequence[Any], vectors: Array) -> None:
        self._index.add(vectors)
        self._held.update(zip(keys, enumerate(map(_hash, vectors), len(self._keys)), strict=True))
        self._keys += keys

    def to_bytes(self) -> bytes:
        """Its form in a package."""
        import faiss

        return msgspec.msgpack.encode((self._length, self._keys, faiss.serialize_index(self._index).data))

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        """The index that `to_bytes` gave."""
        import faiss

        length, keys, serialized = msgspec.msgpack.decode(content, type=tuple[int, list[str | None], memoryview])
        return cls(faiss.deserialize_index(np.frombuffer(serialized, np.uint8)), length, keys)


def _new_index(vectors: Array) -> Any:
    """An empty index that suits these vectors."""
    import faiss

    size, length = vectors.shape
    if size < _LEAST_CLUSTERED_ROWS or vectors.size <= _MOST_EXACT_NUMBERS:
        return faiss.IndexFlatIP(length)
    clusters = min(_CLUSTERS_A_ROOT * math.isqrt(size), size // _SAMPLES_A_CLUSTER)
    index: Any = faiss.index_factory(
        length, f"IVF{clusters},PQ{length // 2}x4fsr,Refine(SQ8)", faiss.METRIC_INNER_PRODUCT
    )
    inverted_file = faiss.extract_index_ivf(index)
    inverted_file.cp.niter, index.k_factor = _CLUSTERING_ROUNDS, _COMPARED_AGAIN
    inverted_file.nprobe = min(_SEARCHED_CLUSTERS, clusters)  # With more than there are, Faiss gives wrong results.
    index.train(vectors[np.random.default_rng(0).permutation(size)[: clusters * _SAMPLES_A_CLUSTER]])
    return index


def _hash(vector: Array) -> int:
    return hash(vector.tobytes())


def is_usable(vectors: Array) -> Array:
    """Whether each row of a matrix has a direction."""
    return np.asarray(np.isfinite(vectors).all(axis=1) & vectors.any(axis=1))


def _usable(length: int, rows: KeyedVectors) -> tuple[list[Any], Array]:
    """The keys that have a usable vector, and those vectors with a norm of 1. They are padded to an even length."""
    keys, parts = list[Any](), [np.empty((0, length), np.float32)]
    for some in _in_steps(row for row in rows if row[1] is not None):
        vectors = np.array([vector for _, vector in some], np.float64).reshape(len(some), length)
        is_kept = is_usable(vectors)
        keys += itertools.compress((key for key, _ in some), is_kept)
        parts.append((vectors[is_kept] / np.linalg.norm(vectors[is_kept], axis=1, keepdims=True)).astype(np.float32))
    return keys, np.pad(np.concatenate(parts), ((0, 0), (0, length % 2)))


def _in_steps(rows: Iterator[tuple[Any, Any]]) -> Iterator[list[tuple[Any, Any]]]:
    while some := list(itertools.islice(rows, _ROWS_A_STEP)):
        yield some
