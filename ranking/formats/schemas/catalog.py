"""The schemas that one process knows, by id. It does no I/O: a `SchemaRegistry` fills it."""

from collections.abc import Iterable
from contextlib import suppress

from rankstream.features.errors import brief
from rankstream.models.extras import require
from rankstream.ranking.formats.json_codec import JSON
from rankstream.ranking.formats.row_keys import without_schema, write_key
from rankstream.ranking.formats.schemas.schema import Definition, Schema, schema_id
from rankstream.ranking.messages.errors import InvalidMessage
from rankstream.ranking.messages.limits import MAX_MESSAGE_BYTES

FORMATS = {"AVRO": "avro:AvroSchema", "PROTOBUF": "protobuf:ProtobufSchema", "JSON": "json_schema:JsonSchema"}
"""The module and the class of each format, by the registry's name for it."""

_OPTIONAL = {
    "requests": ("algorithm", "timestamp", "top_k", "timeout_ms", "slots", "slots.allowed"),
    "feedback": ("id", "attempt", "value", "timestamp"),
    "audits": ("counters", "tables"),
}
"""Our own fields that count as not given where Protobuf cannot tell that from zero or from an empty list."""


def schema_class(name: str) -> type[Schema]:
    """The class of a format."""
    if name not in FORMATS:
        raise InvalidMessage(f"its format is {brief(name)}, and not one of {', '.join(FORMATS)}")
    module, _, attribute = FORMATS[name].partition(":")
    return getattr(require(f"rankstream.ranking.formats.schemas.{module}", "schemas"), attribute)  # type: ignore[no-any-return]


class Catalog:
    """Some schemas, among which are those that responses and audits are written with."""

    def __init__(self) -> None:
        self.definitions: list[Definition] = []
        """All that it has been given, in order, so that another process can be sent those that it lacks."""
        self._by_id: dict[int, Schema] = {}
        self._by_role: dict[tuple[str, str], Schema] = {}

    def add(self, definitions: Iterable[Definition]) -> None:
        """Load more schemas."""
        for definition in definitions:
            schema = schema_class(definition.format)(definition)
            self.definitions.append(definition)
            self._by_id[definition.id] = schema
            if definition.role:
                self._by_role[definition.format, definition.role] = schema

    def get(self, number: int | None) -> Schema | None:
        """The schema with this id, if it is known."""
        return None if number is None else self._by_id.get(number)

    def writer(self, format_name: str, role: str) -> Schema | None:
        """The schema that `responses` or `audits` are written with in a format, if there is one."""
        return self._by_role.get((format_name, role))

    def plain(self, message: bytes | None, role: str, max_bytes: float = MAX_MESSAGE_BYTES) -> bytes | None:
        """A message as MessagePack or JSON, if its schema is known, and otherwise as it is.

        It raises `InvalidMessage` for one that does not fit its schema.
        """
        if not (message and (schema := self.get(schema_id(message)))) or len(message) > max_bytes:
            return message
        try:
            return schema.plain(message, _OPTIONAL.get(role, ()))
        except Exception as error:
            raise _misfit(schema, error) from error

    def readable(self, message: bytes | None, role: str) -> bytes | None:
        """The same as `plain`, but a message that does not fit its schema stays as it is."""
        with suppress(InvalidMessage):
            return self.plain(message, role)
        return message

    def plain_key(self, key: bytes | None) -> bytes | None:
        """A row's key with no schema. It raises `InvalidMessage` for one that does not fit its schema."""
        schema = self.get(schema_id(key))
        if not (key and schema):
            return without_schema(key)
        try:
            parts = schema.read(key, ())
            return JSON.encode(parts) if isinstance(parts, dict) else write_key(parts)
        except Exception as error:
            raise _misfit(schema, error) from error


def _misfit(schema: Schema, error: Exception) -> InvalidMessage:
    cause = "it ends too soon" if isinstance(error, EOFError) else str(error) or type(error).__name__
    return InvalidMessage(f"the message does not fit its schema, which has the id {schema.definition.id}: {cause}")
