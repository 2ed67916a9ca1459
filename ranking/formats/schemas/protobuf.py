"""Protobuf. A message is read with the schema that wrote it, and its fields then go by their names."""

import io
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache, partial
from itertools import compress, starmap
from operator import attrgetter, not_
from typing import Any

import msgspec
from confluent_kafka.schema_registry.confluent import meta_pb2
from confluent_kafka.schema_registry.serde import SchemaId
from google.protobuf import json_format
from google.protobuf.message_factory import GetMessageClass

from rankstream.features.errors import brief
from rankstream.ranking.formats.connect_types import ConnectSchema, read_decimal, with_logical_types
from rankstream.ranking.formats.msgpack_codec import MSGPACK
from rankstream.ranking.formats.schemas.protobuf_files import compiled_files, first_level_messages, proto_text
from rankstream.ranking.formats.schemas.schema import Definition, Schema, SchemaFile

Convert = Callable[[Any], Any]

_TIMESTAMP, _WRAPPERS, _DYNAMIC = (
    "google.protobuf.Timestamp",
    "google/protobuf/wrappers.proto",
    "google/protobuf/struct.proto",
)
_MOST_CONVERTERS = 10_000


class ProtobufSchema(Schema):
    """The `Schema` of Protobuf. It reads any message of its file, and writes the first."""

    def __init__(self, definition: Definition) -> None:
        self.definition, self._messages = definition, first_level_messages(definition.files)
        self._class = GetMessageClass(self._messages[0])
        self.connect_schema = _connect_schema(self._messages[0], {})
        self._header = SchemaId("PROTOBUF", definition.id, message_indexes=[0]).id_to_bytes()

    @staticmethod
    def describe(record_type: Any, name: str) -> str:
        return proto_text(record_type, name)

    @staticmethod
    def compiled(files: Sequence[SchemaFile]) -> Sequence[SchemaFile]:
        return compiled_files(files)

    def read(self, message: bytes, optional: Collection[str]) -> Any:
        parsed = self._parsed(message)
        record = _reader(parsed.DESCRIPTOR, frozenset(optional))(parsed)
        has_logical_types = self.connect_schema and parsed.DESCRIPTOR is self._messages[0]
        return with_logical_types(record, self.connect_schema) if has_logical_types else record

    def plain(self, message: bytes, optional: Collection[str]) -> bytes:
        if self.connect_schema:
            return super().plain(message, optional)
        parsed = self._parsed(message)
        return MSGPACK.encode(_reader(parsed.DESCRIPTOR, frozenset(optional), with_structs=True)(parsed))

    def write(self, record: Any) -> bytes:
        try:
            built = self._class(**_writer(self._messages[0], trusts_texts=True)(record))
        except TypeError:  # A field of text has an integer, as an id may.
            built = self._class(**_writer(self._messages[0])(record))
        payload: bytes = built.SerializeToString()
        return self._header + payload

    def _parsed(self, message: bytes) -> Any:
        if message.startswith(self._header):
            return self._class.FromString(message[len(self._header) :])
        header = SchemaId("PROTOBUF")
        payload = header.from_bytes(io.BytesIO(message)).read()
        return self._class_at(header.message_indexes or ()).FromString(payload)

    def _class_at(self, indexes: Sequence[int]) -> Any:
        """The class of the message to which some indexes lead from the file."""
        choices = self._messages
        for index in indexes:
            if not 0 <= index < len(choices):
                raise ValueError(f"it has no message at the indexes {brief(indexes)}")
            descriptor, choices = choices[index], choices[index].nested_types
        return GetMessageClass(descriptor)


def _connect_schema(descriptor: Any, known: dict[str, ConnectSchema]) -> ConnectSchema:
    """The logical types that Connect has named in the options of a message's fields. It is empty if there are none."""
    if descriptor.name == "VariableScaleDecimal":
        return {"name": "io.debezium.data.VariableScaleDecimal"}
    if descriptor.full_name not in known:
        known[descriptor.full_name] = {}  # A message may hold itself.
        fields = []
        for field in descriptor.fields:
            options = type(field.GetOptions()).FromString(field.GetOptions().SerializeToString())
            meta = options.Extensions[meta_pb2.field_meta]  # type: ignore[attr-defined]
            name = meta.params.get("connect.name", "")
            is_scalar = not field.message_type or field.message_type.file.name == _WRAPPERS
            inner = ({"name": name} if name else {}) if is_scalar else _connect_schema(field.message_type, known)
            if inner:
                fields.append({"field": field.name, **({"items": inner} if field.is_repeated else inner)})
        known[descriptor.full_name] = {"fields": fields} if fields else {}
    return known[descriptor.full_name]


@lru_cache(_MOST_CONVERTERS)
def _reader(descriptor: Any, optional: frozenset[str], with_structs: bool = False) -> Convert:
    """A function from a message to a dict. A field that can tell that it is not set is then null.

    `with_structs`, the items of its own lists may be structs, which are quicker to make and are encoded as dicts are.
    """
    if descriptor.full_name == _TIMESTAMP:
        return lambda time: time.seconds * 1000 + time.nanos // 1_000_000
    if descriptor.full_name == "google.type.Date":
        return lambda day: f"{day.year:04}-{day.month:02}-{day.day:02}"
    if descriptor.full_name == "google.type.TimeOfDay":
        return lambda time: f"{time.hours:02}:{time.minutes:02}:{time.seconds:02}"
    if descriptor.full_name == "confluent.type.Decimal":
        return lambda number: read_decimal(number.value, number.scale)
    if descriptor.file.name == _WRAPPERS:
        return attrgetter("value")
    if descriptor.file.name == _DYNAMIC:
        return lambda value: _with_integers(json_format.MessageToDict(value))
    fields = [
        (field.name, field.has_presence and not field.has_default_value, _field_reader(field, optional, with_structs))
        for field in descriptor.fields
    ]
    blanks = [field.name for field in descriptor.fields if field.name in optional and not field.has_presence]

    def read(message: Any) -> dict[str, Any]:
        record: dict[str, Any] = {}
        for name, has_presence, convert in fields:
            value = getattr(message, name)
            may_be_unset = has_presence and (convert or not value)
            if may_be_unset and not message.HasField(name):
                record[name] = None
            else:
                record[name] = convert(value) if convert else value
        for name in blanks:
            record[name] = record[name] or None
        return record

    return read


def _field_reader(field: Any, optional: frozenset[str], with_structs: bool = False) -> Convert | None:
    if _is_map(field):
        value = _field_reader(field.message_type.fields_by_name["value"], frozenset())
        return lambda entries: {str(key): value(item) if value else item for key, item in entries.items()}
    if field.message_type:
        inner = frozenset(path.partition(".")[2] for path in optional if path.startswith(f"{field.name}."))
        has_several_fields = len(field.message_type.fields) > 1  # `attrgetter` gives a tuple only for several.
        if with_structs and has_several_fields and _is_flat_list(field):
            return _flat_reader(field.message_type, inner)
        return _each(field, partial(_reader, field.message_type, inner))
    if field.enum_type:
        names = {value.number: value.name for value in field.enum_type.values}
        return _each(field, lambda: names.get)
    return list if field.is_repeated else None


def _flat_reader(descriptor: Any, optional: frozenset[str]) -> Convert:
    """A function from some messages of scalars to their records. One with a blank field is read with more care."""
    names = [field.name for field in descriptor.fields]
    renamed = {f"field{number}": name for number, name in enumerate(names)}  # A struct reserves some names.
    record = msgspec.defstruct("Record", list(renamed), rename=renamed, gc=False)
    values_of, read = attrgetter(*names), _reader(descriptor, optional)

    def read_all(messages: Sequence[Any]) -> list[Any]:
        rows = list(map(values_of, messages))
        records = list(starmap(record, rows))
        has_blank = map(not_, map(all, rows))
        for position in compress(range(len(rows)), has_blank):
            records[position] = read(messages[position])
        return records

    return read_all


@lru_cache(_MOST_CONVERTERS)
def _writer(descriptor: Any, trusts_texts: bool = False) -> Convert:
    """A function from a dict to what a message's constructor takes.

    One that `trusts_texts` leaves its own lists of flat records as they are, with any integer in a field of text.
    """
    if descriptor.full_name == _TIMESTAMP:
        return lambda time_ms: {"seconds": time_ms // 1000, "nanos": time_ms % 1000 * 1_000_000}
    if descriptor.file.name == _WRAPPERS:
        return lambda value: {"value": value}
    if descriptor.file.name == _DYNAMIC:
        return lambda value: json_format.ParseDict(value, GetMessageClass(descriptor)())
    converted = [field for field in descriptor.fields if not (trusts_texts and _is_flat_list(field))]
    by_field = {field.name: _field_writer(field) for field in converted}
    writers = {name: write for name, write in by_field.items() if write}
    return lambda record: {
        name: writers[name](value) if name in writers else value for name, value in record.items() if value is not None
    }


def _field_writer(field: Any) -> Convert | None:
    if _is_map(field):
        value = _field_writer(field.message_type.fields_by_name["value"])
        return value and (lambda entries: {key: value(item) for key, item in entries.items()})
    if field.message_type:
        return _each(field, partial(_writer, field.message_type))
    return _each(field, lambda: _as_text) if field.type == field.TYPE_STRING else None


def _is_flat_list(field: Any) -> bool:
    """Whether a field is a list of messages that have only numbers, booleans, texts and bytes."""
    item = field.message_type
    if not (item and field.is_repeated) or _is_map(field) or item.file.name.startswith(("google/", "confluent/")):
        return False
    return not any(inner.message_type or inner.enum_type or inner.is_repeated for inner in item.fields)


def _as_text(value: Any) -> Any:
    return str(value) if type(value) is int else value


def _is_map(field: Any) -> bool:
    return bool(field.message_type and field.message_type.GetOptions().map_entry)


def _each(field: Any, converter: Callable[[], Convert]) -> Convert:
    """The converter of a field's value or of its list. It is made when it is needed, as a message may hold itself."""
    if field.is_repeated:
        return lambda items: list(map(converter(), items))
    return lambda item: converter()(item)


def _with_integers(value: Any) -> Any:
    """A `Value` holds every number as a double."""
    if isinstance(value, dict):
        return {name: _with_integers(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_integers, value))
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value
