"""The rows of live tables as one request read them.

Its audit names their records, which the topics hold until they are compacted.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress

from rankstream.features.columns.keys import Key
from rankstream.features.columns.layouts import Rows
from rankstream.features.graph.tables import Query, Table
from rankstream.features.runtime.live_tables import LiveTables, TableReading, version_of, versioned_columns
from rankstream.features.runtime.row_cache import CachedTables, Row, RowStore
from rankstream.ranking.formats.row_keys import read_key
from rankstream.ranking.formats.rows import RowDecoder, as_row, read_row
from rankstream.ranking.messages.errors import InvalidMessage
from rankstream.stream.kafka.cluster import Kafka
from rankstream.stream.live.table_topic import TableTopic
from rankstream.stream.tools.search import recall_rows


class RecordedRows(LiveTables):
    """The `LiveTables` of one request's readings. A lookup that they do not cover gets the `current` rows."""

    def __init__(
        self, kafka: Kafka, tables: Iterable[Table], readings: Mapping[str, TableReading], current: LiveTables
    ) -> None:
        self.uncovered: set[str] = set()
        """The tables that have given current rows."""
        self._current, self._rows, columns = current, dict[str, dict[Key, Row | None]](), {}
        for table in (table for table in tables if table.name in readings):
            reading, decoder = readings[table.name], RowDecoder(table)
            rows = self._rows[table.name] = dict.fromkeys(reading.unknown)
            columns[table.name] = versioned_columns(table)
            for record in recall_rows(kafka, table.name, reading.versions):
                with suppress(InvalidMessage):
                    values, unchanged = decoder.cells(read_row(record.value) or {})
                    key = read_key(record.key, table.key)
                    if unchanged:  # They are in some earlier record.
                        row = TableTopic(kafka, table.name, table.key or ()).row(
                            record.key or b"", (record.partition, record.offset)
                        )
                        values, _ = decoder.cells(row or {})
                    rows[key] = as_row(columns[table.name], [version_of(record.partition, record.offset), *values])
        self._cached = CachedTables(columns)

    @property
    def names(self) -> Collection[str]:
        return self._current.names

    def refresh(self) -> None:
        self._current.refresh()

    def resolve(self, queries: Sequence[Query], through: Callable[[RowStore], RowStore]) -> Sequence[Rows]:
        results: list[Rows] = []
        for query in queries:
            if (rows := self._rows.get(query.table.name)) is not None and set(query.keys) - {None} <= rows.keys():
                results += self._cached.resolve([query], self)
            else:
                self.uncovered.add(query.table.name)
                results += self._current.resolve([query], through)
        return results

    def fetch(self, wanted: Mapping[str, Sequence[Key]], deadline: float | None = None) -> dict[str, list[Row | None]]:
        """The recorded rows of some keys."""
        return {name: list(map(self._rows[name].get, keys)) for name, keys in wanted.items()}
