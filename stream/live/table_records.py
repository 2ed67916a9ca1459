"""The reading of a record of a live table's topic, which workers and every command share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from rankstream.features.columns.keys import Key
from rankstream.ranking.formats.row_keys import read_key
from rankstream.ranking.formats.rows import read_row
from rankstream.ranking.messages.arrivals import TABLES
from rankstream.ranking.messages.errors import InvalidMessage
from rankstream.stream.kafka.records import Message, headers_of
from rankstream.stream.kafka.schema_registry import KEY_SCHEMA_HEADER, SchemaRegistry, schema_in_headers


class TableRecord(NamedTuple):
    """What one record says."""

    key: Key | None
    """The key, or `None` if that cannot be read."""
    row: dict[str, Any] | None
    """The whole row, or `None` for a delete and for a record that cannot be read."""
    error: InvalidMessage | None = None


def read_record(schemas: SchemaRegistry, message: Message, key_names: Sequence[str] | None) -> TableRecord:
    """What a record says. It raises only `Unavailable`, while the schema registry is away."""
    key = None
    try:
        key = read_key(plain_key(schemas, message), key_names)
        return TableRecord(key, plain_row(schemas, message))
    except InvalidMessage as error:
        return TableRecord(key, None, error)


def plain_key(schemas: SchemaRegistry, message: Message) -> bytes | None:
    """A record's key with no schema. It raises `InvalidMessage`."""
    spelling, headers = message.key(), headers_of(message)
    # Avro's bytes with no prefix can pass for text.
    if headers and KEY_SCHEMA_HEADER in dict(headers) and not (spelling or b"").startswith((b"{", b'"')):
        raise InvalidMessage(schema_in_headers([KEY_SCHEMA_HEADER]))
    return schemas.plain_key(spelling)


def plain_row(schemas: SchemaRegistry, message: Message) -> dict[str, Any] | None:
    """A record's row, or `None` for a delete. It raises `InvalidMessage`."""
    return read_row(schemas.plain(message.value(), TABLES))
