"""Columns that outlive a batch: cached table rows, and values memoized on them. They only grow."""

import sys
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from rankstream.features.columns.layouts import (
    Block,
    Buffer,
    Codes,
    Column,
    Lists,
    Numbers,
    Objects,
    Spans,
    Vectors,
    Vocabulary,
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
    def whole(self) -> Column:
        """All the rows, mostly without a copy. It is valid until the next `append`."""

    @abstractmethod
    def nbytes(self) -> int:
        """The memory that it takes."""

    def take(self, rows: Index) -> Column:
        """Some of the rows."""
        return self.whole().take(rows)


class NumberStorage(Storage):
    """A storage of floats."""

    def __init__(self) -> None:
        self._values = Buffer(np.float64)

    def append(self, column: Column) -> None:
        self._values.extend(column.floats())

    def whole(self) -> Column:
        return Numbers(self._values.data[: self._values.size])

    def take(self, rows: Index) -> Column:
        return Numbers(self._values.data.take(rows))

    def nbytes(self) -> int:
        return self._values.data.nbytes


class BlockStorage(Storage):
    """A storage of the columns of a `Block`, with each row's floats side by side."""

    def __init__(self, height: int) -> None:
        self._height, self._matrix = height, Buffer(np.float64, height)

    def append(self, column: Column) -> None:
        self._matrix.extend(column.floats().reshape(self._height, -1).T)

    def whole(self) -> Column:
        return self.take(np.arange(self._matrix.size))

    def take(self, rows: Index) -> Column:
        return Block(self._matrix.data.take(rows, 0).ravel("F"), self._height)

    def nbytes(self) -> int:
        return self._matrix.data.nbytes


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

    def whole(self) -> Column:
        return Codes(self._codes.data[: self._codes.size], self._vocabulary)

    def nbytes(self) -> int:
        return self._codes.data.nbytes + self._vocabulary.nbytes


class VectorStorage(Storage):
    """A storage of vectors of one size."""

    def __init__(self, size: int, dtype: Any = np.float32) -> None:
        self._size = size
        self._matrix = Buffer(dtype, size)

    def append(self, column: Column) -> None:
        self._matrix.extend(column.vectors(self._size))

    def whole(self) -> Column:
        return Vectors(self._matrix.data[: self._matrix.size])

    def nbytes(self) -> int:
        return self._matrix.data.nbytes


class ListStorage(Storage):
    """A storage of lists, whose items are in another storage."""

    def __init__(self, items: Storage) -> None:
        self._items = items
        self._bounds, self._absent = Buffer(np.intp), Buffer(bool)
        self._bounds.extend(np.zeros(1, np.intp))
        self._whole: Lists | None = None

    def append(self, column: Column) -> None:
        lists, self._whole = column.lists(), None
        self._items.append(lists.items)
        self._bounds.extend(self._bounds.data[self._absent.size] + lists.bounds[1:])
        self._absent.extend(lists.absent)

    def whole(self) -> Column:
        if self._whole is None:
            bounds, absent = (buffer.data[: buffer.size] for buffer in (self._bounds, self._absent))
            self._whole = Lists(self._items.whole(), bounds, absent)
        return self._whole

    def nbytes(self) -> int:
        return self._items.nbytes() + self._bounds.data.nbytes + self._absent.data.nbytes


class SpanStorage(Storage):
    """A storage of `Spans`."""

    def __init__(self, dtype: Any) -> None:
        self._values, self._spans = Buffer(dtype), Buffer(np.intp, 2)

    def append(self, column: Column) -> None:
        assert isinstance(column, Spans)
        self._spans.extend(np.where(column.spans < 0, -1, column.spans + self._values.size))
        self._values.extend(column.values)

    def whole(self) -> Column:
        return Spans(self._values.data, self._spans.data[: self._spans.size])

    def take(self, rows: Index) -> Column:
        return Spans(self._values.data, self._spans.data.take(rows, 0))

    def nbytes(self) -> int:
        return self._values.data.nbytes + self._spans.data.nbytes


class ObjectStorage(Storage):
    """A storage of any Python objects."""

    def __init__(self) -> None:
        self._values: list[Any] = []
        self._held_bytes = 0

    def append(self, column: Column) -> None:
        values = column.objects()
        self._values.extend(values)
        self._held_bytes += sum(map(rough_size, values))

    def whole(self) -> Column:
        return Objects(self._values)

    def nbytes(self) -> int:
        return sys.getsizeof(self._values) + self._held_bytes


def storage_for(column_type: DataType) -> Storage:
    """An empty storage for a table's column. Integers are coded like strings, since a float would round large ones."""
    if column_type.item:
        return ListStorage(storage_for(column_type.item))
    if column_type.size:
        return VectorStorage(column_type.size)
    return NumberStorage() if column_type.kind == "float" else CodeStorage()
