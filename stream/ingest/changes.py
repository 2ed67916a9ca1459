"""What each record of a live table's topic, or of the events topic, changes in the views."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rankstream.features.errors import brief
from rankstream.features.graph.counters import CounterTable
from rankstream.features.graph.tables import LiveTable
from rankstream.features.runtime.live_tables import version_of
from rankstream.models.counting import EventJoiner
from rankstream.models.errors import InvalidMessage
from rankstream.models.schemas.catalog import Catalog
from rankstream.models.schemas.schema import schema_id
from rankstream.models.stores.counters import Increment
from rankstream.models.stores.live_tables import table_change
from rankstream.models.wire.messages import TABLES
from rankstream.models.wire.problems import problem
from rankstream.models.wire.rows import RowDecoder, read_key
from rankstream.stream.ingest.view_writer import Changes
from rankstream.stream.kafka.cluster import Message, arrival_ms
from rankstream.stream.kafka.producer import OutputProducer
from rankstream.stream.telemetry.logs import Throttle

_warnings = Throttle(logging.getLogger(__name__))


def row_changes(table: LiveTable, producer: OutputProducer, schemas: Catalog) -> Changes:
    """The reader of one partition of a table's topic. A bad row changes nothing, and becomes a dead letter."""
    decode, key_size = RowDecoder(table).decode, table.key_size

    def changes(message: Message, is_new: bool) -> Iterator[tuple[int, Any]]:
        text, value, offset = message.key(), message.value(), message.offset()
        try:
            if schemas.definitions:
                text = schemas.plain_key(text)
                value = schemas.plain(value, TABLES)
            if text and text[0] == 0 and schema_id(text) is not None:
                raise InvalidMessage("the key's schema is not known")
            key = read_key(text, key_size)
            cells = None if value is None else [version_of(message.partition(), offset), *decode(value)]
            yield 0, table_change(key, offset, cells)
        except InvalidMessage as error:
            if is_new:
                key_text = (text or b"").decode(errors="replace")
                _warnings.warning("invalid_row", f"{message.topic()} offset {message.offset()}: {error}")
                producer.reject(
                    message, problem("invalid_row", InvalidMessage(f"row {brief(key_text)} of {table.name}: {error}"))
                )

    return changes


def event_changes(
    tables: Sequence[CounterTable], forgotten: Mapping[str, int], fates: Counter[tuple[str, str]]
) -> Changes:
    """The reader of one partition of the events topic. Only new events count in `fates`."""
    joiner = EventJoiner(tables, forgotten, repeated := Counter[tuple[str, str]]())

    def changes(message: Message, is_new: bool) -> list[tuple[int, Increment]]:
        joiner.fates = fates if is_new else repeated
        return joiner.increments(message.offset(), arrival_ms(message) or 0, message.value() or b"")

    return changes
