"""The base of the sources of counters. A counter's row holds for one request, so it is never cached."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rankstream.features.columns.keys import Key
from rankstream.features.columns.layouts import Rows
from rankstream.features.columns.types import Index
from rankstream.features.graph.counters import CounterTable
from rankstream.features.graph.tables import Query
from rankstream.features.runtime.counter_reads import CounterReads, CounterRows
from rankstream.features.runtime.sources import TableReader, TableSource


class KeysAt(NamedTuple):
    """Some keys of a counter, each with the time at which its window ends."""

    keys: Sequence[Key]
    times_ms: Index


CounterKeys = Mapping[CounterTable, KeysAt]


class Counters(TableSource):
    """A source of counters. A logged request gets the rows that it read then. This base has had no event."""

    def read(self, wanted: CounterKeys, deadline: float | None = None) -> Sequence[CounterRows]:
        """The rows of all these keys, in the order asked. A server that is waited for raises `Late` at `deadline`."""
        return [[table.empty] * len(keys) for table, (keys, _) in wanted.items()]

    def why_stale(self, table: CounterTable, time_ms: int) -> str | None:
        """The reason that the rows that it read last may be wrong for a request of this time, if there is one."""
        return None

    def resolve(self, queries: Sequence[Query], reader: TableReader) -> Sequence[Rows]:
        records = [_reads_of(query, reader) for query in queries]
        ids = list(map(CounterReads.ask, records, queries))
        distinct = list(dict.fromkeys(records))
        wanted = {reads.table: _unread(reads, reader) for reads in distinct if reads.unread_keys}
        try:
            found = dict(zip(wanted, reader.access.wait_for(self.read, wanted) if wanted else (), strict=True))
        except Exception:
            for reads in distinct:
                reads.abandon()
            raise
        for reads in distinct:
            for request, _ in reads.unread_counts:
                reason = self.why_stale(reads.table, reader.requests[request].timestamp or 0)
                if reason:
                    reader.stale[request] = reason
            reads.complete(found.get(reads.table, ()))
        return list(map(CounterReads.rows, records, ids))


def _reads_of(query: Query, reader: TableReader) -> CounterReads:
    table = query.table
    assert isinstance(table, CounterTable)
    if table.id not in reader.counts:
        reader.counts[table.id] = CounterReads(table, reader.requests)
    return reader.counts[table.id]


def _unread(reads: CounterReads, reader: TableReader) -> KeysAt:
    requests, counts = zip(*reads.unread_counts, strict=True)
    times_ms = np.array([reader.requests[request].timestamp or 0 for request in requests], np.int64)
    return KeysAt(reads.unread_keys, times_ms.repeat(counts))
