"""The writer of Avro. fastavro writes all but a response's ranking, which is far quicker to write by columns."""

import io
import struct
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain, repeat
from types import NoneType
from typing import Any

import fastavro

_RANKING = "ranking"
_MEMBERS = {NoneType: "null", str: "string", float: "double"}
_pack_double = struct.Struct("<d").pack


class AvroWriter:
    """A writer of one schema, which is given as it was registered, with the types that it imports."""

    def __init__(self, schema: Any, imported: dict[str, Any], role: str | None) -> None:
        def parsed(schema: Any) -> Any:
            return fastavro.parse_schema(schema, dict(imported), expand=True)

        self._whole, self._is_strict = parsed(schema), role is None
        self._entry_fields: list[Any] = []
        if role == "responses":
            fields = schema["fields"]
            position = [field["name"] for field in fields].index(_RANKING)
            self._before = parsed(schema | {"fields": fields[:position]})
            self._after = parsed(schema | {"fields": fields[position + 1 :]})
            self._entry_fields = fields[position]["type"]["items"]["fields"]

    def write(self, record: Any, buffer: io.BytesIO) -> None:
        """Append a record."""
        columns = [_column(record[_RANKING], field) for field in self._entry_fields]
        if not (columns and all(columns)):
            fastavro.schemaless_writer(buffer, self._whole, record, strict_allow_default=self._is_strict)
            return
        fastavro.schemaless_writer(buffer, self._before, record)
        cells = chain.from_iterable(zip(*columns, strict=True))
        buffer.write(b"".join([_long(len(record[_RANKING])), *cells, _long(0)]))
        fastavro.schemaless_writer(buffer, self._after, record)


def _column(entries: Sequence[dict[str, Any]], field: Any) -> list[bytes]:
    """The bytes of a union in each entry, if all are null, all strings or all doubles. Otherwise there are none."""
    values: list[Any] = list(map(dict.get, entries, repeat(field["name"])))
    types = set(map(type, values))
    member = _MEMBERS.get(types.pop()) if len(types) == 1 else None
    if not isinstance(field["type"], list) or member not in field["type"]:
        return []
    number = _long(field["type"].index(member))
    if member == "string":
        return [number + _long(len(text)) + text for text in map(str.encode, values)]
    if member == "double":
        return list(map(number.__add__, map(_pack_double, values)))
    return [number] * len(values)


@lru_cache(2**10)
def _long(value: int) -> bytes:
    buffer = io.BytesIO()
    fastavro.schemaless_writer(buffer, "long", value)
    return buffer.getvalue()
