"""A column that stays as MessagePack until something needs its values as Python objects."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rankstream.features.columns.layouts import Column, Objects
from rankstream.features.columns.message_pack import DOUBLE, as_float, read_value
from rankstream.features.columns.types import Floats, Index
from rankstream.features.kernels import Doubles, Out, kernel


class PackedValues(Column):
    """A column of MessagePack values that stand end to end. A reader has checked each of them."""

    content: bytes
    count: int
    decode: Callable[[bytes], Sequence[Any]]
    """A function from a MessagePack array of these values to its items."""
    keys: bytes | None = None
    """The values in the form of `encode_keys`, if the reader has made that too."""
    _objects: Objects | None = None

    @staticmethod
    def joined(parts: Sequence[Any]) -> Column:
        keys = None if parts[0].keys is None else b"\0".join([part.keys for part in parts if part.count])
        content = b"".join([part.content for part in parts])
        return PackedValues(content, sum([part.count for part in parts]), parts[0].decode, keys)

    def take(self, rows: Index) -> Column:
        return self._decoded().take(rows)

    def objects(self) -> Sequence[Any]:
        return self._decoded().values

    def size(self) -> int:
        return self.count

    def texts(self) -> Sequence[str | None]:
        return self._decoded().texts()

    def floats(self) -> Floats:
        values = np.empty(self.count)
        are_numbers = _read_numbers(self.content, values)
        return values if are_numbers else self._decoded().floats()

    def encoded_keys(self) -> bytes:
        return Column.encoded_keys(self) if self.keys is None else self.keys

    def packed(self) -> bytes:
        return b"\xdd" + self.count.to_bytes(4) + self.content

    def _decoded(self) -> Objects:
        if self._objects is None:
            self._objects = Objects(self.decode(self.packed()))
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
