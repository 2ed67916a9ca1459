"""Records that stay as MessagePack, field by field, until something needs them as Python objects."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from msgspec import Struct

from rankstream.features.columns.layouts import Column, Objects, concatenated
from rankstream.features.columns.message_pack import DOUBLE, as_float, read_value
from rankstream.features.columns.types import Floats, Index
from rankstream.features.kernels import Doubles, Out, kernel

Decode = Callable[[Any], Sequence[Any]]
"""A function from a MessagePack array to its items."""


def as_array(values: bytes, size: int) -> bytes:
    """A MessagePack array of so many values, which stand end to end."""
    return b"\xdd" + size.to_bytes(4) + values


class PackedRecords(Struct, eq=False, gc=False):
    """One request's actions, which can be used like a tuple of them. A reader has checked every value."""

    size: int
    fields: Mapping[str, tuple[int, Decode]]
    """The number and the decoder of each field."""
    content: bytes
    bounds: Sequence[int]
    """Field `i` has the `content` from `bounds[i]` up to `bounds[i + 1]`. The ids as encoded keys follow the last."""
    whole: Any
    """The array of the records, as it was sent."""
    decode: Decode
    _records: Sequence[Any] | None = None

    def values(self, name: str) -> bytes:
        """One field's values, end to end."""
        number = self.fields[name][0]
        return self.content[self.bounds[number] : self.bounds[number + 1]]

    def records(self) -> Sequence[Any]:
        """The records as Python objects."""
        if self._records is None:
            self._records = self.decode(self.whole)
        return self._records

    def __len__(self) -> int:
        return self.size

    def __iter__(self) -> Iterator[Any]:
        return iter(self.records())

    def __getitem__(self, position: Any) -> Any:
        return self.records()[position]


class Records(Column):
    """A column of the actions of requests that are all packed."""

    parts: Sequence[PackedRecords]
    count: int

    def take(self, rows: Index) -> Column:
        return Objects(self.objects()).take(rows)

    def objects(self) -> Sequence[Any]:
        return concatenated(part.records() for part in self.parts)

    def field(self, name: str) -> Column:
        return PackedField(self, name)


class PackedField(Column):
    """One field of packed records."""

    records: Records
    name: str
    _objects: Objects | None = None

    def take(self, rows: Index) -> Column:
        return self._decoded().take(rows)

    def objects(self) -> Sequence[Any]:
        return self._decoded().values

    def size(self) -> int:
        return self.records.count

    def texts(self) -> Sequence[str | None]:
        return self._decoded().texts()

    def floats(self) -> Floats:
        is_read = _read_numbers(self._joined(), values := np.empty(self.records.count))
        return values if is_read else self._decoded().floats()

    def encoded_keys(self) -> bytes:
        if self.name != "id":
            return Column.encoded_keys(self)
        return b"\0".join([part.content[part.bounds[-1] :] for part in self.records.parts if part.size])

    def _joined(self) -> bytes:
        return b"".join([part.values(self.name) for part in self.records.parts])

    def _decoded(self) -> Objects:
        if self._objects is None:
            _, decode = self.records.parts[0].fields[self.name]
            self._objects = Objects(decode(as_array(self._joined(), self.records.count)))
        return self._objects


@kernel
def _read_numbers(content: bytes, values: Out[Doubles]) -> bool:
    """Null is NaN. It returns whether every value was that or a number."""
    at = 0
    for row in range(len(values)):
        kind, number, at = read_value(content, at)
        if kind > DOUBLE:
            return False
        values[row] = as_float(kind, number)
    return True
