"""The interface of a format whose schemas are in a registry."""

from collections.abc import Collection, Sequence
from types import MappingProxyType
from typing import Any, Protocol

import msgspec
from msgspec import inspect

from rankstream.ranking.formats.connect_types import ConnectSchema
from rankstream.ranking.formats.decoder import load
from rankstream.ranking.formats.msgpack_codec import MSGPACK

HEADER_BYTES = 5
NAMESPACE = "rankstream"
ARRAYS = (inspect.ListType, inspect.VarTupleType, inspect.SetType, inspect.FrozenSetType)
RECORDS = (inspect.StructType, inspect.DataclassType)

SchemaFile = tuple[str, str]
"""The name under which a schema is imported, and its text."""


class Definition(msgspec.Struct, frozen=True):
    """All that any process needs in order to use one schema, without the registry."""

    id: int
    format: str
    """The registry's name of the format: `AVRO`, `PROTOBUF` or `JSON`."""
    files: Sequence[SchemaFile]
    """The schemas that it refers to, each after those that it needs, and then the schema itself."""
    role: str | None = None
    """`responses` or `audits`, if a worker writes those with it."""


class Schema(Protocol):
    """One schema of one format. It turns framed messages into plain ones, which a `Codec` reads, and back."""

    definition: Definition
    connect_schema: ConnectSchema = MappingProxyType({})
    """The logical types that Kafka Connect has named in it."""

    def __init__(self, definition: Definition) -> None:
        """Load a definition whose files are those of `compiled`."""

    @staticmethod
    def describe(record_type: Any, name: str) -> str:
        """The text of a schema for a struct, under this name."""

    @staticmethod
    def compiled(files: Sequence[SchemaFile]) -> Sequence[SchemaFile]:
        """The registry's files, in the form that loads. By default they load as they are."""
        return files

    def read(self, message: bytes, optional: Collection[str]) -> Any:
        """A framed message as dicts and lists. The `optional` paths are null where a format cannot leave them out."""

    def write(self, record: Any) -> bytes:
        """Dicts and lists as a framed message."""

    def plain(self, message: bytes, optional: Collection[str]) -> bytes:
        """A framed message as MessagePack or JSON."""
        return MSGPACK.encode(self.read(message, optional))

    def framed(self, message: bytes) -> bytes:
        """A message in MessagePack or JSON as a framed one."""
        return self.write(load(message).read(Any))


def header(schema_id: int) -> bytes:
    """The start of a message that is framed with a schema."""
    return b"\0" + schema_id.to_bytes(HEADER_BYTES - 1)


def schema_id(message: bytes | None) -> int | None:
    """The id in a message's header, or `None` if it is not framed."""
    if message and message[0] == 0 and len(message) > HEADER_BYTES:
        return int.from_bytes(message[1:HEADER_BYTES])
    return None


def alternatives(declared: inspect.Type) -> tuple[list[inspect.Type], bool]:
    """The types that a value may have, other than null, and whether it may be null.

    A choice among fixed values counts as their type, and a time that may be a number counts as an integer.
    """
    if isinstance(declared, inspect.Metadata):
        return alternatives(declared.type)
    if isinstance(declared, inspect.UnionType):
        found = [member for part in declared.types for member in alternatives(part)[0]]
        is_time = {inspect.DateTimeType, inspect.IntType} <= set(map(type, found))
        return [inspect.IntType()] if is_time else found, declared.includes_none
    if isinstance(declared, inspect.LiteralType | inspect.EnumType):
        values = declared.values if isinstance(declared, inspect.LiteralType) else [x.value for x in declared.cls]
        return list(map(inspect.type_info, dict.fromkeys(map(type, values)))), False
    return ([], True) if isinstance(declared, inspect.NoneType) else ([declared], False)


class RecordNames(dict[Any, str]):
    """The name that each struct has in one schema."""

    def add(self, record: Any) -> str:
        """Give a struct its class's name, with a number if another has that."""
        name = record.__name__
        self[record] = name if name not in self.values() else f"{name}{len(self)}"
        return self[record]
