"""The base of the sources of counters. A counter's row holds for one request, so it is never cached."""

from collections.abc import Mapping, Sequence

from rankstream.features.columns.layouts import Rows
from rankstream.features.graph.counters import CounterTable
from rankstream.features.graph.tables import Query
from rankstream.features.runtime.counter_reads import CounterReads, CounterRows, KeysAt
from rankstream.features.runtime.sources import TableReader, TableSource

CounterKeys = Mapping[CounterTable, KeysAt]


class Counters(TableSource):
    """A source of counters. A logged request gets the rows that it read then. This base has had no event."""

    def read(self, wanted: CounterKeys, deadline: float | None = None) -> Sequence[CounterRows]:
        """The rows that are wanted of each counter. A server that is waited for raises `Late` at `deadline`."""
        return [[table.empty] * len(keys_at.times_ms) for table, keys_at in wanted.items()]

    def why_stale(self, table: CounterTable, time_ms: int) -> str | None:
        """The reason that the rows that it read last may be wrong for a request of this time, if there is one."""
        return None

    def resolve(self, queries: Sequence[Query], reader: TableReader) -> Sequence[Rows]:
        by_table = _by_table(queries)
        records = [
            CounterReads(table, reader.requests, of_table, earlier=reader.counts.get(table.id))
            for table, of_table in by_table.items()
        ]
        incomplete = [reads for reads in records if len(reads.unread_owners)]
        if incomplete:
            wanted = {reads.table: reads.wanted() for reads in incomplete}
            for reads, rows in zip(incomplete, reader.access.wait_for(self.read, wanted), strict=True):
                reads.complete(rows)
                self._note_stale_requests(reads, reader)
        results: dict[Query, Rows] = {}
        for reads in records:
            reader.counts[reads.table.id] = reads
            results |= reads.results(by_table[reads.table])
        return [results[query] for query in queries]

    def _note_stale_requests(self, reads: CounterReads, reader: TableReader) -> None:
        for number, request in enumerate(reader.requests):
            reason = self.why_stale(reads.table, request.timestamp or 0)
            if reason and number in reads.unread_owners:
                reader.stale[number] = reason


def _by_table(queries: Sequence[Query]) -> dict[CounterTable, list[Query]]:
    by_table: dict[CounterTable, list[Query]] = {}
    for query in queries:
        assert isinstance(query.table, CounterTable)
        by_table.setdefault(query.table, []).append(query)
    return by_table
