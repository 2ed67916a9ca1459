"""Columns that outlive a batch: cached table rows, and values memoized on them. They only grow."""

import sys
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from rankstream.features.columns.layouts import (
    Buffer,
    Codes,
    Column,
    Lists,
    Numbers,
    Objects,
    Vectors,
    Vocabulary,
    object_array,
    spans,
)
from rankstream.features.columns.types import DataType, Index
from rankstream.features.columns.values import rough_size

_BYTES_PER_WORD = 160
"""What a vocabulary spends on a word beside the word itself: dict entry, code, model token."""


class Storage(ABC):
    """A column that grows at its end."""

    @abstractmethod
    def append(self, column: Column) -> None:
        """Add these rows at the end."""

    @abstractmethod
    def take(self, ids: Index) -> Column:
        """The rows at these positions."""

    @abstractmethod
    def nbytes(self) -> int:
        """The memory that it takes."""


class NumberStorage(Storage):
    """A storage of floats."""

    def __init__(self) -> None:
        self._values = Buffer(np.float64)

    def append(self, column: Column) -> None:
        self._values.extend(column.floats())

    def take(self, ids: Index) -> Column:
        return Numbers(self._values.data[ids])

    def nbytes(self) -> int:
        return self._values.data.nbytes


class CountedVocabulary(Vocabulary):
    """A vocabulary that knows its size in memory."""

    nbytes = 0

    def __missing__(self, word: Any) -> int:
        self.nbytes += sys.getsizeof(word) + _BYTES_PER_WORD
        return super().__missing__(word)


class CodeStorage(Storage):
    """A storage of strings or integers, as codes in a vocabulary."""

    def __init__(self) -> None:
        self._codes = Buffer(np.intp)
        self._vocabulary = CountedVocabulary()

    def append(self, column: Column) -> None:
        self._codes.extend(self._vocabulary.encode(column.objects()).codes)

    def take(self, ids: Index) -> Column:
        return Codes(self._codes.data[ids], self._vocabulary)

    def nbytes(self) -> int:
        return self._codes.data.nbytes + self._vocabulary.nbytes


class VectorStorage(Storage):
    """A storage of vectors of one size."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._matrix = Buffer(np.float32, size)

    def append(self, column: Column) -> None:
        self._matrix.extend(column.vectors(self._size))

    def take(self, ids: Index) -> Column:
        return Vectors(self._matrix.data[ids])

    def nbytes(self) -> int:
        return self._matrix.data.nbytes


class ListStorage(Storage):
    """A storage of lists, whose items are in another storage."""

    def __init__(self, items: Storage) -> None:
        self._items = items
        self._item_count = 0
        self._starts, self._lengths, self._absent = Buffer(np.intp), Buffer(np.intp), Buffer(bool)

    def append(self, column: Column) -> None:
        lists = column.lists()
        self._items.append(lists.items)
        self._starts.extend(self._item_count + lists.lengths.cumsum() - lists.lengths)
        self._lengths.extend(lists.lengths)
        self._absent.extend(lists.absent)
        self._item_count += len(lists.owner)

    def take(self, ids: Index) -> Column:
        lengths = self._lengths.data[ids]
        items = self._items.take(spans(self._starts.data[ids], lengths))
        return Lists(items, lengths, self._absent.data[ids])

    def nbytes(self) -> int:
        return self._items.nbytes() + 2 * self._starts.data.nbytes + self._absent.data.nbytes


class ObjectStorage(Storage):
    """A storage of any Python objects."""

    def __init__(self) -> None:
        self._values = Buffer(object)
        self._held_bytes = 0

    def append(self, column: Column) -> None:
        values = column.objects()
        self._values.extend(object_array(values))
        self._held_bytes += sum(map(rough_size, values))

    def take(self, ids: Index) -> Column:
        return Objects(self._values.data[ids].tolist())

    def nbytes(self) -> int:
        return self._values.data.nbytes + self._held_bytes


def storage_for(column_type: DataType) -> Storage:
    """An empty storage for a table's column. Integers are coded like strings, since a float would round large ones."""
    if column_type.item:
        return ListStorage(storage_for(column_type.item))
    if column_type.size:
        return VectorStorage(column_type.size)
    return NumberStorage() if column_type.kind == "float" else CodeStorage()
