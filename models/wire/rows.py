"""The records of a live table's topic. The key is text, and the value is the whole row as a map, or null."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any

import msgspec
import numpy as np

from rankstream.features.columns.keys import Key
from rankstream.features.columns.types import DataType
from rankstream.features.columns.values import as_text
from rankstream.features.errors import BadValue, brief
from rankstream.features.graph.tables import MAX_KEY_PART, Table
from rankstream.models.errors import InvalidMessage
from rankstream.models.wire.decoder import Decoder, decode_map
from rankstream.models.wire.limits import MAX_LENGTH

_TEXT = Annotated[str, msgspec.Meta(max_length=MAX_LENGTH)] | int
_parts = msgspec.json.Decoder(list[str | int]).decode


def write_key(key: Any) -> bytes:
    """A key as its record has it. A key of several parts is a JSON array of strings."""
    try:
        parts = list(map(as_text, key if isinstance(key, tuple | list) else [key]))
        if parts and None not in parts:
            return msgspec.json.encode(parts) if len(parts) > 1 else str(parts[0]).encode()
    except (BadValue, UnicodeError):
        pass
    raise InvalidMessage(f"a key is a string, an integer or a tuple of those, not {brief(key)}")


def read_key(text: bytes | None, size: int) -> Key:
    """The key of a record, which has so many parts. It raises `InvalidMessage`."""
    if text is None:
        raise InvalidMessage("the record has no key")
    try:
        parts = [text.decode()] if size == 1 else list(map(str, _parts(text)))
    except (UnicodeError, msgspec.DecodeError):
        parts = []
    if len(parts) != size:
        raise InvalidMessage(f"the key {brief(text)} is not {'UTF-8' if size == 1 else f'a JSON array of {size} ids'}")
    if max(map(len, parts)) > MAX_KEY_PART:
        raise InvalidMessage(f"the key is longer than {MAX_KEY_PART} characters")
    return parts[0] if size == 1 else tuple(parts)


def has_part(text: bytes, size: int, parts: Iterable[int], value: str) -> bool:
    """Whether a record's key, which has so many parts, has this value in one of these."""
    try:
        key = read_key(text, size)
    except InvalidMessage:
        return False
    return key == value if isinstance(key, str) else any(key[at] == value for at in parts)


class RowDecoder:
    """A reader of one table's rows. A column that a row leaves out is missing, and other fields are ignored."""

    def __init__(self, table: Table) -> None:
        self._columns = columns = sorted(table.columns.items())
        fields = [
            (f"column{at}", cell_type(kind) | None, msgspec.field(default=None, name=name))
            for at, (name, kind) in enumerate(columns)
        ]
        self._decoder: Decoder[Any] = Decoder(msgspec.defstruct("Row", fields, gc=False))
        self._others = [at for at, (_, kind) in enumerate(columns) if kind.kind != "float"]

    def decode(self, value: bytes) -> list[Any]:
        """The cells in the order of the columns' names, with an embedding as bytes. It raises `InvalidMessage`."""
        cells = list(msgspec.structs.astuple(self._decoder.decode(value)))
        if cells and cells.count(None) == len(cells):
            self._check_names(decode_map(value))
        for at in self._others:
            if type(cells[at]) is not str and cells[at] is not None:
                cells[at] = _stored(cells[at], *self._columns[at])
        return cells

    def _check_names(self, row: Mapping[str, Any]) -> None:
        """A row that is still in its envelope, such as Debezium's, would otherwise erase every column."""
        if row and row.keys().isdisjoint(names := [name for name, _ in self._columns]):
            raise InvalidMessage(f"the row has {brief(list(row))}, and none of the columns {brief(names)}")


def cell_type(kind: DataType, text: Any = _TEXT) -> Any:
    """The type that a column's cells have in a message, where a string's is `text`."""
    if kind.size:
        return list[float]
    if kind.item:
        return list[cell_type(kind.item, text) | None]  # type: ignore[misc]
    return text if kind.annotation is str else kind.annotation


def _stored(cell: Any, name: str, kind: DataType) -> Any:
    if kind.size:
        if not cell:  # Protobuf cannot leave a list out.
            return None
        if len(cell) != kind.size or not math.isfinite(sum(cell)):
            raise InvalidMessage(f"expected {kind.size} finite numbers - at `$.{name}`")
        return np.array(cell, "<f4").tobytes()
    if kind.item:
        if len(cell) > MAX_LENGTH:
            raise InvalidMessage(f"the length is {len(cell)}; the limit is {MAX_LENGTH} - at `$.{name}`")
        return [None if item is None else _stored(item, name, kind.item) for item in cell]
    if kind.annotation is int and not -(2**63) <= cell < 2**63:
        raise InvalidMessage(f"expected an integer of 64 bits - at `$.{name}`")
    return str(cell) if kind.kind == "str" else cell


def as_row(columns: Iterable[str], cells: Sequence[Any]) -> dict[str, Any]:
    """Stored cells by name, with each embedding as an array."""
    row = dict(zip(columns, cells, strict=True))
    for name in (name for name, cell in row.items() if type(cell) is bytes):
        row[name] = np.frombuffer(row[name], "<f4")
    return row
