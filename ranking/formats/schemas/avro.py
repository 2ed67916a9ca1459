"""Avro. A message is read with the schema that wrote it, and its fields then go by their names."""

import io
import json
from collections.abc import Collection, Iterator
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

import fastavro
import msgspec
from msgspec import inspect

from rankstream.features.errors import RankstreamError
from rankstream.ranking.formats.connect_types import ConnectSchema, with_logical_types
from rankstream.ranking.formats.schemas.avro_writer import AvroWriter
from rankstream.ranking.formats.schemas.schema import (
    ARRAYS,
    HEADER_BYTES,
    NAMESPACE,
    RECORDS,
    Definition,
    RecordNames,
    Schema,
    alternatives,
    header,
)

_SCALARS: dict[type, str] = {
    inspect.BoolType: "boolean",
    inspect.IntType: "long",
    inspect.FloatType: "double",
    inspect.BytesType: "bytes",
    **dict.fromkeys((inspect.StrType, inspect.DateTimeType, inspect.DateType, inspect.UUIDType), "string"),
}
_ANY_SCALAR = ["null", "boolean", "double", "string"]
_ANY = [*_ANY_SCALAR, {"type": "array", "items": [*_ANY_SCALAR, {"type": "array", "items": _ANY_SCALAR}]}]
_EPOCH, _MILLISECOND = datetime(1970, 1, 1, tzinfo=UTC), timedelta(milliseconds=1)


class AvroSchema(Schema):
    """The `Schema` of Avro."""

    def __init__(self, definition: Definition) -> None:
        self.definition, named = definition, dict[str, Any]()
        for _, text in definition.files:
            imported = dict(named)
            parsed = fastavro.parse_schema(json.loads(text), named)
        _check_bounded(parsed, named, (), {})
        if any("connect.name" in text for _, text in definition.files):
            self.connect_schema = _connect_schema(parsed, named, {})
        self._has_logical_types = any("logicalType" in text for _, text in definition.files)
        self._parsed = fastavro.parse_schema(json.loads(text), dict(imported), expand=True)
        self._writer = AvroWriter(json.loads(text), imported, definition.role)

    @staticmethod
    def describe(record_type: Any, name: str) -> str:
        schema = _described(inspect.type_info(record_type), RecordNames())
        return json.dumps({"namespace": NAMESPACE} | schema | {"name": name}, indent=2)

    def read(self, message: bytes, optional: Collection[str]) -> Any:
        record: Any = fastavro.schemaless_reader(io.BytesIO(message[HEADER_BYTES:]), self._parsed, None)
        if self._has_logical_types:
            record = _without_logical_types(record)
        return with_logical_types(record, self.connect_schema) if self.connect_schema else record

    def write(self, record: Any) -> bytes:
        buffer = io.BytesIO()
        buffer.write(header(self.definition.id))
        self._writer.write(record, buffer)
        return buffer.getvalue()


def _without_logical_types(value: Any) -> Any:
    """A timestamp becomes Unix milliseconds, a decimal a float, and a date, a time or a UUID its text."""
    if isinstance(value, dict):
        return {name: _without_logical_types(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_logical_types, value))
    if isinstance(value, datetime):
        return (value.replace(tzinfo=value.tzinfo or UTC) - _EPOCH) // _MILLISECOND
    if isinstance(value, Decimal):
        return float(value)
    return str(value) if isinstance(value, date | time | UUID) else value


def _connect_schema(schema: Any, named: dict[str, Any], known: dict[str, ConnectSchema]) -> ConnectSchema:
    """The logical types that Connect has named in an Avro schema, apart from those that Avro's reader follows."""
    if isinstance(schema, list):
        members = [member for member in schema if member != "null"]
        return _connect_schema(members[0], named, known) if len(members) == 1 else {}
    if isinstance(schema, str):
        if schema in named and schema not in known:
            known[schema] = _connect_schema(named[schema], named, known)
        return known.get(schema, {})
    if "logicalType" in schema:
        return {}
    found = {"name": schema.get("connect.name", ""), "parameters": schema.get("connect.parameters")}
    if schema["type"] == "array":
        found["items"] = _connect_schema(schema["items"], named, known)
    elif schema["type"] == "record":
        fields = schema["fields"]
        found["fields"] = [{"field": field["name"], **_connect_schema(field["type"], named, known)} for field in fields]
    return found


def _check_bounded(schema: Any, named: dict[str, Any], outer: tuple[str, ...], known: dict[str, bool]) -> bool:
    """Refuse a schema under which a few bytes can ask for endless work, and say whether its values take any bytes."""
    if isinstance(schema, str):
        return _check_bounded(named[schema], named, outer, known) if schema in named else schema != "null"
    if isinstance(schema, list):
        for member in schema:
            _check_bounded(member, named, outer, known)
        return True
    if schema["type"] == "record":
        name = schema["name"]
        if name in outer:
            raise RankstreamError(f"its record {name} holds itself, so its depth has no limit")
        if name not in known:
            sized = [_check_bounded(field["type"], named, (*outer, name), known) for field in schema["fields"]]
            known[name] = any(sized)
        return known[name]
    if schema["type"] == "map":
        _check_bounded(schema["values"], named, outer, known)
    elif schema["type"] == "array" and not _check_bounded(schema["items"], named, outer, known):
        raise RankstreamError("it has an array whose items take no bytes, so its length has no limit")
    return bool(schema["type"] != "null" and schema.get("size") != 0)


def _described(declared: inspect.Type, names: RecordNames, *, nullable: bool = False) -> Any:
    members, has_null = alternatives(declared)
    if any(isinstance(member, inspect.AnyType) for member in members):
        return _ANY
    union = ["null"] * (has_null or nullable) + [_member(member, names) for member in members]
    return union[0] if len(union) == 1 else union


def _member(declared: inspect.Type, names: RecordNames) -> Any:
    if isinstance(declared, ARRAYS):
        return {"type": "array", "items": _described(declared.item_type, names)}
    if isinstance(declared, inspect.TupleType):
        return {"type": "array", "items": _ANY}
    if isinstance(declared, inspect.DictType):
        return {"type": "map", "values": _described(declared.value_type, names)}
    if isinstance(declared, RECORDS) and declared.cls in names:
        return names[declared.cls]
    if isinstance(declared, RECORDS):
        return {"type": "record", "name": names.add(declared.cls), "fields": list(_fields(declared.fields, names))}
    if type(declared) not in _SCALARS:
        raise RankstreamError(f"Avro has no type for {declared}")
    return _SCALARS[type(declared)]


def _fields(fields: tuple[inspect.Field, ...], names: RecordNames) -> Iterator[dict[str, Any]]:
    """A field with a default keeps it where Avro can say it. Otherwise its default is null, which means the same."""
    for field in fields:
        default = field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
        members, has_null = alternatives(field.type)
        is_plain = len(members) == 1 and not has_null and not isinstance(members[0], inspect.AnyType)
        keeps = is_plain and (type(default) in (bool, int, float, str) or default in ((), [], {}, frozenset()))
        described = _described(field.type, names, nullable=not (field.required or keeps))
        defaults = (
            {"default": msgspec.to_builtins(default) if keeps else None} if has_null or not field.required else {}
        )
        yield {"name": field.encode_name, "type": described} | defaults
