"""The values of a live table's records: a whole row as a map, or a delete, bare or as a connector wraps them."""

import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from functools import lru_cache, partial
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from rapidfuzz.distance import OSA

from rankstream.features.columns.types import DataType
from rankstream.features.errors import brief
from rankstream.features.graph.tables import Table
from rankstream.ranking.formats.connect_types import is_unavailable, with_logical_types
from rankstream.ranking.formats.decoder import decode_map
from rankstream.ranking.formats.row_keys import has_embedded_schema
from rankstream.ranking.messages.errors import InvalidMessage
from rankstream.ranking.messages.limits import MAX_LENGTH

_TEXT = Annotated[str, msgspec.Meta(max_length=MAX_LENGTH)] | int
_BASE64 = re.compile(r"(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=|[A-Za-z0-9+/]{4})")
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_SHORTEST_MISSPELT = 4
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def read_row(value: bytes | None) -> dict[str, Any] | None:
    """The row that a record holds, or `None` for a delete. It raises `InvalidMessage`."""
    if value is None:
        return None
    row: Any = decode_map(value)
    if has_embedded_schema(row):
        row = with_logical_types(row["payload"], row["schema"] or {})
    if isinstance(row, dict) and "op" in row and "source" in row and ("after" in row or "before" in row):
        row = _row_in_envelope(row)
    if row is None:
        return None
    if not isinstance(row, dict):
        raise InvalidMessage(f"a row is a map of its columns, not {brief(row)}")
    is_deleted = row.get("__deleted") in ("true", True) or row.get("__op") == "d"
    return None if is_deleted else row


def _row_in_envelope(envelope: Mapping[str, Any]) -> Any:
    """Debezium's operations are create, read in a snapshot, update and delete."""
    operation, row = envelope["op"], envelope.get("after")
    if operation == "d":
        return None
    if operation not in ("c", "r", "u") or row is None:
        raise InvalidMessage(f"the change has the operation {brief(operation)}, and no whole row in `after`")
    return row


class Cells(NamedTuple):
    """A row in a table's types, in the order of the columns' names, with an embedding as bytes."""

    values: list[Any]
    unchanged: list[int]
    """The positions of the cells that the record says only did not change. They are `None` in `values`."""


class RowDecoder:
    """A reader of one table's rows. A column that a row leaves out is missing, and other fields are ignored."""

    def __init__(self, table: Table) -> None:
        self._columns = sorted(table.columns.items())
        self.names = [name for name, _ in self._columns]
        cell_types = [cell_type(kind) | None for _, kind in self._columns]
        fields = [
            (f"column{position}", cell_types[position], msgspec.field(default=None, name=name))
            for position, name in enumerate(self.names)
        ]
        self._type = msgspec.defstruct("Row", fields, gc=False)
        self._not_floats = [position for position, (_, kind) in enumerate(self._columns) if kind.kind != "float"]
        self._check_names = lru_cache(64)(partial(_check_names, self.names))

    def cells(self, row: Mapping[str, Any]) -> Cells:
        """The cells of a row. It raises `InvalidMessage`."""
        self._check_names(tuple(row))
        unchanged = [position for position in self._not_floats if is_unavailable(row.get(self.names[position]))]
        if unchanged:
            row = {**row, **{self.names[position]: None for position in unchanged}}
        try:
            typed = msgspec.convert(row, self._type)
        except msgspec.ValidationError:
            typed = self._convert_text(row)
        except (UnicodeError, OverflowError) as error:
            raise InvalidMessage(str(error)) from None
        values = list(msgspec.structs.astuple(typed))
        for position in self._not_floats:
            if type(values[position]) is not str and values[position] is not None:
                values[position] = _stored(values[position], *self._columns[position])
        return Cells(values, unchanged)

    def _convert_text(self, row: Mapping[str, Any]) -> Any:
        """Convert a row that has numbers or dates as text, or 3.0 for 3."""
        numeric = [name for name, kind in self._columns if kind.annotation in (int, float)]
        numbers = {name: _number(row[name], name) for name in numeric if isinstance(row.get(name), str | dict)}
        try:
            return msgspec.convert({**row, **numbers}, self._type, strict=False)
        except (msgspec.ValidationError, UnicodeError, OverflowError) as error:
            raise InvalidMessage(str(error)) from None


def _number(value: str | dict[str, Any], name: str) -> Any:
    """The number that some text means. A date or a time is Unix milliseconds, as it is in a table's file."""
    if isinstance(value, dict):
        is_decimal = value.keys() == {"scale", "value"}
    elif _ISO_DATE.match(value):
        return _milliseconds(value, name)
    else:
        try:
            return msgspec.convert(value, int | float, strict=False)
        except msgspec.ValidationError:
            # Base64 of a small number starts with a capital, a digit or a sign, and an ordinary word does not.
            is_decimal = bool(_BASE64.fullmatch(value)) and not value[0].islower()
    if is_decimal:
        raise InvalidMessage(
            f"{brief(value)} is no number - at `$.{name}`. If it is a decimal whose schema was left out, give the "
            "connector decimal.handling.mode=string"
        )
    raise InvalidMessage(f"expected a number, got {brief(value)} - at `$.{name}`")


def _milliseconds(text: str, name: str) -> int:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise InvalidMessage(f"{brief(text)} is no date - at `$.{name}`") from None
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // timedelta(milliseconds=1)


def _check_names(columns: Sequence[str], fields: Collection[str]) -> None:
    """Refuse a row whose values would be lost because it names its fields otherwise."""
    if not all(isinstance(field, str) for field in fields):
        raise InvalidMessage(f"the names of a row's fields must be text, and are {brief(fields)}")
    absent = [name for name in columns if name not in fields]
    ignored = [field for field in fields if field not in columns]
    for name in absent:
        for field in ignored:
            if _is_misspelling(field, name):
                raise InvalidMessage(
                    f"the row has {brief(field)} and not the column {name!r}; rename it, or send {name!r} as null"
                )
    if ignored and columns and len(absent) == len(columns):
        raise InvalidMessage(f"the row has {brief(ignored)}, and none of the columns {brief(columns)}")


def _is_misspelling(field: str, column: str) -> bool:
    """Names that differ in a number or in a word of one letter, as `size_x` and `size_y` do, are of other things."""
    field_letters, column_letters = (re.sub(r"[\W_]", "", name).casefold() for name in (field, column))
    if field_letters == column_letters:
        return True
    field_marks, column_marks = (re.findall(r"\d+|(?<![^\W_])[^\W\d_](?![^\W_])", name) for name in (field, column))
    if field_marks != column_marks or min(len(field_letters), len(column_letters)) < _SHORTEST_MISSPELT:
        return False
    return bool(OSA.distance(field_letters, column_letters, score_cutoff=1) <= 1)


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
    for name, cell in row.items():
        if type(cell) is bytes:
            row[name] = np.frombuffer(cell, "<f4")
    return row
