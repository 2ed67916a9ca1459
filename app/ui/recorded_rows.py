"""The rows of live tables as one request read them.

Its audit names their records, which the topics hold until they are compacted.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

from rankstream.features.columns.keys import Key
from rankstream.features.columns.layouts import Rows
from rankstream.features.graph.tables import Query, Table
from rankstream.features.runtime.cached_tables import LiteralTables
from rankstream.features.runtime.row_cache import Row
from rankstream.features.runtime.sources import Sources, TableReader, TableSource
from rankstream.features.runtime.versions import TableReading, version_of, versioned_columns
from rankstream.ranking.formats.row_keys import read_key
from rankstream.ranking.formats.rows import RowDecoder, as_row, read_row
from rankstream.ranking.messages.errors import InvalidMessage
from rankstream.stream.kafka.cluster import Kafka
from rankstream.stream.live.table_topic import TableTopic
from rankstream.stream.tools.search import recall_rows


class RecordedRows(TableSource):
    """The source of the rows that one request read. A lookup that those do not cover gets the `current` rows."""

    def __init__(
        self, kafka: Kafka, tables: Iterable[Table], readings: Mapping[str, TableReading], current: Sources
    ) -> None:
        self.uncovered: set[str] = set()
        """The tables that have given current rows."""
        read = [table for table in tables if table.name in readings]
        rows = {table.name: _recorded(kafka, table, readings[table.name]) for table in read}
        self._recorded = LiteralTables({table.name: versioned_columns(table) for table in read}, rows)
        self._current = current
        self.lost = {name for name, kept in rows.items() if len(kept) < _row_count(readings[name])}
        """The tables whose topics no longer have all the rows that were read."""

    def resolve(self, queries: Sequence[Query], reader: TableReader) -> Sequence[Rows]:
        results: list[Rows] = []
        for query in queries:
            rows = self._recorded.rows.get(query.table.name)
            if rows is not None and set(query.keys) - {None} <= rows.keys():
                results += self._recorded.resolve([query], reader)
            else:
                self.uncovered.add(query.table.name)
                results += self._current[query.table.name].resolve([query], reader)
        return results


def _row_count(reading: TableReading) -> int:
    return len(set(reading.versions)) + len(set(reading.unknown))


def _recorded(kafka: Kafka, table: Table, reading: TableReading) -> dict[Key, Row | None]:
    """Those rows of a reading that the table's topic still has."""
    rows: dict[Key, Row | None] = dict.fromkeys(reading.unknown)
    columns, decoder = versioned_columns(table), RowDecoder(table)
    for record in recall_rows(kafka, table.name, reading.versions):
        with suppress(InvalidMessage):
            values, unchanged = decoder.cells(read_row(record.value) or {})
            if unchanged:  # They are in some earlier record.
                topic = TableTopic(kafka, table.name, table.key or ())
                values, _ = decoder.cells(topic.row(record.key or b"", (record.partition, record.offset)) or {})
            version = version_of(record.partition, record.offset)
            rows[read_key(record.key, table.key)] = as_row(columns, [version, *values])
    return rows
