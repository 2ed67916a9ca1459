"""One node's values for a whole batch. Each layout converts to the others on demand."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence, Sized
from itertools import accumulate, pairwise
from operator import attrgetter
from types import MappingProxyType, NoneType
from typing import Any, Protocol, TypeVar

import msgspec
import numpy as np
from msgspec import Struct

from rankstream.features.columns.keys import encode_keys, encode_plain_keys
from rankstream.features.columns.types import Array, Floats, Index
from rankstream.features.columns.values import to_floats, to_texts
from rankstream.features.errors import BadValue
from rankstream.features.kernels import Flags, Integers, Out, SingleMatrix, kernel

T = TypeVar("T")

_SEQUENCES = (tuple, list, frozenset, np.ndarray)


def object_array(values: Sequence[Any]) -> Array:
    """An array of these objects, in which a tuple stays one item."""
    return np.fromiter(values, dtype=object, count=len(values))


def concatenated(parts: Iterable[Iterable[Any]]) -> list[Any]:
    """The items of all the parts, in one list."""
    whole: list[Any] = []
    for part in parts:
        whole.extend(part)
    return whole


def picked(values: Sequence[T], positions: Index) -> list[T]:
    """The values at some positions."""
    return [values[position] for position in positions.tolist()]


class Buffer:
    """An array that grows at its end, in amortised constant time."""

    def __init__(self, dtype: Any, width: int | None = None) -> None:
        self.data: Array = np.empty(0 if width is None else (0, width), dtype)
        self.size = 0

    def extend(self, values: Array) -> None:
        """Add rows at the end. This may replace `data`."""
        end = self.size + len(values)
        if end > len(self.data):
            grown = np.empty((end + end // 2, *self.data.shape[1:]), self.data.dtype)
            grown[: self.size] = self.data[: self.size]
            self.data = grown
        self.data[self.size : end] = values
        self.size = end


class Vocabulary(dict[Any, int]):
    """A mapping that numbers each distinct value on first sight. Code 0 is `None`."""

    def __init__(self) -> None:
        super().__init__({None: 0})
        self.words: list[Any] = [None]
        self._mapped: dict[Callable[[Sequence[Any]], Array], Buffer] = {}

    def __missing__(self, word: Any) -> int:
        code = self[word] = len(self.words)
        self.words.append(word)
        return code

    def encode(self, words: Sequence[Any]) -> Codes:
        """These words as a column of codes."""
        return Codes(np.fromiter(map(self.__getitem__, words), np.intp, len(words)), self)

    def mapped(self, convert: Callable[[Sequence[Any]], Array]) -> Array:
        """The result of `convert` for every word, by code. Each word is converted once, and the function is kept."""
        buffer = self._mapped.get(convert)
        if buffer is None or buffer.size < len(self.words):
            converted = convert(self.words[buffer.size if buffer else 0 :])
            buffer = self._mapped[convert] = buffer or Buffer(converted.dtype, *converted.shape[1:])
            buffer.extend(converted)
        return buffer.data


class Column(Struct, eq=False):
    """One value for each row of a batch. Each subclass is a layout in memory."""

    @staticmethod
    def joined(parts: Sequence[Any]) -> Column:
        """One column with the rows of several that all have this layout."""
        return Objects(concatenated(part.objects() for part in parts))

    @abstractmethod
    def take(self, rows: Index) -> Column:
        """A column of only these rows, in this order."""

    @abstractmethod
    def objects(self) -> Sequence[Any]:
        """Immutable Python values, `None` where missing."""

    def size(self) -> int:
        """The number of rows."""
        return len(self.objects())

    def missing(self) -> Array:
        """Whether each row is missing."""
        values = self.objects()
        if NoneType not in set(map(type, values)):
            return np.zeros(len(values), bool)
        return np.array([value is None for value in values], dtype=bool)

    def floats(self) -> Floats:
        """The values as numbers, with NaN where one is missing."""
        return to_floats(self.objects())

    def texts(self) -> Sequence[str | None]:
        """The values as the text by which they are compared."""
        return to_texts(self.objects())

    def encoded_keys(self) -> bytes:
        """The values as keys, in the form of `encode_keys`."""
        return encode_plain_keys(self.objects()) or encode_keys(self.texts())

    def packed(self) -> bytes:
        """The values as a MessagePack array."""
        return msgspec.msgpack.encode(self.objects())

    def lists(self) -> Lists:
        """The values as lists."""
        values = self.objects()
        absent = np.zeros(len(values), bool)
        if set(map(type, values)) != {tuple}:
            for value in values:
                if value is not None and not isinstance(value, _SEQUENCES):
                    raise BadValue(value, "a list or None")
            values, absent = [() if value is None else value for value in values], self.missing()
        return Lists(Objects(concatenated(values)), np.array([0, *accumulate(map(len, values))]), absent)

    def vectors(self, size: int | None = None) -> Array:
        """A float32 matrix, with a row of NaN where a vector is missing."""
        values = self.objects()
        rows = {}
        for row, value in enumerate(values):
            if value is not None:
                vector = np.asarray(value)
                if vector.ndim != 1 or vector.dtype.kind not in "fiub" or size not in (None, len(vector)):
                    raise BadValue(value, f"{size or 'a list of'} numbers or None")
                rows[row], size = vector, len(vector)
        matrix = np.full((len(values), size or 0), np.nan, np.float32)
        for row, vector in rows.items():
            matrix[row] = vector
        return matrix

    def field(self, name: str) -> Column:
        """One field of each struct, or one column of each table row."""
        values = self.objects()
        try:
            return Objects(list(map(attrgetter(name), values)))
        except AttributeError:
            return Objects([None if value is None else getattr(value, name) for value in values])


class Objects(Column):
    """A column of Python objects."""

    values: Sequence[Any]
    _lists: Lists | None = None
    _floats: Floats | None = None
    _texts: Sequence[str | None] | None = None
    _keys: bytes | None = None

    def lists(self) -> Lists:
        if self._lists is None:
            self._lists = Column.lists(self)
        return self._lists

    def floats(self) -> Floats:
        if self._floats is None:
            self._floats = to_floats(self.values)
        return self._floats

    def texts(self) -> Sequence[str | None]:
        if self._texts is None:
            self._texts = to_texts(self.values)
        return self._texts

    def encoded_keys(self) -> bytes:
        if self._keys is None:
            self._keys = Column.encoded_keys(self)
        return self._keys

    def take(self, rows: Index) -> Objects:
        return Objects(picked(self.values, rows))

    def objects(self) -> Sequence[Any]:
        return self.values


class Numbers(Column):
    """A column of floats, with NaN where one is missing."""

    values: Floats

    def take(self, rows: Index) -> Numbers:
        return Numbers(self.values.take(rows))

    def objects(self) -> Sequence[Any]:
        return floats_or_none(self.values, self.missing())

    def missing(self) -> Array:
        return np.isnan(self.values)

    def floats(self) -> Floats:
        return self.values


class Block(Column):
    """Several columns of numbers that were computed together. `floats` gives them one after another."""

    values: Floats
    height: int

    def take(self, rows: Index) -> Block:
        return Block(self.values.reshape(self.height, -1)[:, rows].ravel(), self.height)

    def objects(self) -> Sequence[Any]:
        return list(map(tuple, self.values.reshape(self.height, -1).T.tolist()))

    def floats(self) -> Floats:
        return self.values


def floats_or_none(values: Floats, missing: Array) -> list[float | None]:
    """The numbers as a list, with `None` where one is missing."""
    listed: list[float | None] = values.tolist()
    for row in missing.nonzero()[0].tolist():
        listed[row] = None
    return listed


class Codes(Column):
    """A column of codes in a vocabulary."""

    codes: Index
    vocabulary: Vocabulary

    def take(self, rows: Index) -> Codes:
        return Codes(self.codes.take(rows), self.vocabulary)

    def objects(self) -> Sequence[Any]:
        return self.vocabulary.mapped(object_array).take(self.codes).tolist()  # type: ignore[no-any-return]

    def missing(self) -> Array:
        return np.equal(self.codes, 0)

    def floats(self) -> Floats:
        return self.vocabulary.mapped(to_floats)[self.codes]


class Vectors(Column):
    """A column of float32 vectors, with a row of NaN where one is missing."""

    matrix: Array

    def __post_init__(self) -> None:
        self.matrix.setflags(write=False)

    def take(self, rows: Index) -> Vectors:
        return Vectors(self.matrix.take(rows, 0))

    def objects(self) -> Sequence[Any]:
        return [None if gone else row for row, gone in zip(self.matrix, self.missing(), strict=True)]

    def missing(self) -> Array:
        _find_incomplete(self.matrix, missing := np.empty(len(self.matrix), bool))
        return missing

    def vectors(self, size: int | None = None) -> Array:
        return self.matrix if size in (None, self.matrix.shape[1]) else super().vectors(size)


@kernel
def _find_incomplete(matrix: SingleMatrix, missing: Out[Flags]) -> None:
    for row in range(len(matrix)):
        finite = 0
        for at in range(matrix.shape[1]):
            finite += abs(matrix[row, at]) < np.inf
        missing[row] = finite < max(1, matrix.shape[1])


def bounds_of(lengths: Index) -> Index:
    """The bounds of lists of these lengths, which stand end to end."""
    bounds = np.zeros(len(lengths) + 1, np.intp)
    lengths.cumsum(out=bounds[1:])
    return bounds


class Lists(Column):
    """A column of lists. Row `i` has the `items` from `bounds[i]` up to `bounds[i + 1]`, and a missing list none."""

    items: Column
    bounds: Index
    absent: Array

    @property
    def lengths(self) -> Index:
        """The length of each list."""
        return self.bounds[1:] - self.bounds[:-1]

    @property
    def owner(self) -> Index:
        """The row of each item."""
        return np.arange(len(self.absent)).repeat(self.lengths)

    def with_items(self, items: Column) -> Lists:
        """Lists of the same lengths, with other items."""
        return Lists(items, self.bounds, self.absent)

    def present(self) -> Lists:
        """The same lists without their missing items."""
        missing = self.items.missing()
        if not np.count_nonzero(missing):
            return self
        kept = (~missing).nonzero()[0]
        return Lists(self.items.take(kept), kept.searchsorted(self.bounds), self.absent)

    def take(self, rows: Index) -> Lists:
        absent, bounds = self.absent.take(rows), np.empty(len(rows) + 1, np.intp)
        positions = np.empty(_taken_bounds(self.bounds, rows, bounds), np.intp)
        _item_positions(self.bounds, rows, bounds, positions)
        return Lists(self.items.take(positions), bounds, absent)

    def objects(self) -> Sequence[Any]:
        items = self.items.objects()
        return [
            None if absent else tuple(items[start:end])
            for (start, end), absent in zip(pairwise(self.bounds.tolist()), self.absent.tolist(), strict=True)
        ]

    def missing(self) -> Array:
        return self.absent

    def lists(self) -> Lists:
        return self


@kernel
def _taken_bounds(bounds: Integers, rows: Integers, taken: Out[Integers]) -> int:
    """The bounds of these rows, once they stand end to end. It returns the last."""
    taken[0] = 0
    for at, row in enumerate(rows):
        taken[at + 1] = taken[at] + bounds[row + 1] - bounds[row]
    return int(taken[-1])


@kernel
def _item_positions(bounds: Integers, rows: Integers, taken: Integers, positions: Out[Integers]) -> None:
    for at, row in enumerate(rows):
        for item in range(taken[at + 1] - taken[at]):
            positions[taken[at] + item] = bounds[row] + item


class Spans(Column):
    """A column of lists of numbers, each a span of one array. Taking rows copies no item."""

    values: Array
    spans: Index
    """The start and the end of each row's list. Both are -1 where it is missing."""

    @staticmethod
    def of(lists: Sequence[Sized | None], values: Array) -> Spans:
        """The column in which lists of these sizes have these values, end to end."""
        spans, end = [], 0
        for items in lists:
            spans.append((-1, -1) if items is None else (end, end + len(items)))
            end += len(items or ())
        return Spans(values, np.array(spans, np.intp).reshape(-1, 2))

    def take(self, rows: Index) -> Spans:
        return Spans(self.values, self.spans.take(rows, 0))

    def objects(self) -> Sequence[Any]:
        return [None if start < 0 else tuple(self.values[start:end].tolist()) for start, end in self.spans.tolist()]


class RowsById(Protocol):
    """The rows of one table that are in memory, by row id. An id never changes, and id 0 is an unknown key's row."""

    memo_bytes: int
    """The memory that is taken by values that are memoized on these rows."""

    @property
    def names(self) -> Iterable[str]:
        """The names of the columns."""

    def take(self, name: str, ids: Index) -> Column:
        """One column of these rows."""

    def numbers(self, names: tuple[str, ...]) -> tuple[Floats, Index]:
        """A matrix with the floats of each row id, and the places of these columns in its rows."""

    def codes(self, names: tuple[str, ...]) -> tuple[Index, Index, int]:
        """A matrix with the codes of each row id, the places of these columns in its rows, and a bound on the codes."""

    def mapped(self, names: tuple[str, ...], convert: Callable[[Sequence[Any]], Floats]) -> Floats:
        """A matrix with a row for each row id, which holds the results of `convert` for these coded columns."""

    def lists(self, name: str) -> Lists:
        """A column of lists, by row id."""


class Rows(Column):
    """A column of table rows, by their ids in a store."""

    ids: Index
    store: RowsById

    def take(self, rows: Index) -> Rows:
        return Rows(self.ids.take(rows), self.store)

    def objects(self) -> Sequence[Any]:
        columns = {name: self.field(name).objects() for name in self.store.names}
        return [
            MappingProxyType({name: values[row] for name, values in columns.items()}) if row_id else None
            for row, row_id in enumerate(self.ids.tolist())
        ]

    def missing(self) -> Array:
        return np.equal(self.ids, 0)

    def field(self, name: str) -> Column:
        return self.store.take(name, self.ids)
