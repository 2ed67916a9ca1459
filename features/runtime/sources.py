"""The one interface through which rows arrive, and one batch's reading of its tables through it."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Protocol, TypeVar

import numpy as np
from msgspec import Struct

from rankstream.features.columns.frame import Request
from rankstream.features.columns.layouts import Rows
from rankstream.features.columns.types import Array, Index
from rankstream.features.errors import Stale, Unavailable
from rankstream.features.graph.counters import Reading
from rankstream.features.graph.tables import Query, Table
from rankstream.features.runtime.counter_reads import CounterReads, WriteCounts
from rankstream.features.runtime.stats import BatchStats
from rankstream.features.runtime.versions import TableReading, readings_of

T = TypeVar("T")
R = TypeVar("R")

Search = Callable[[Array, int], Sequence[str]]
"""A function that gives the keys of so many rows whose vectors are nearest to one, the nearest first."""


class TableSource(Protocol):
    """A source of the rows of some tables: a package, Redis, a log, or literals."""

    def resolve(self, queries: Sequence[Query], reader: TableReader) -> Sequence[Rows]:
        """The rows for each query. It asks a server once for them all, and tells the `reader` what must be recorded."""

    def vector_search(self, table: str, column: str, reader: TableReader, request: int) -> Search | None:
        """The search of a column as one request finds it, if the rows change. Otherwise the package has an index."""
        return None


Sources = Mapping[str, TableSource]
"""The source of each table, by the table's name."""


def from_source(source: TableSource, tables: Iterable[Table]) -> dict[str, TableSource]:
    """The `Sources` in which these tables all come from one source."""
    return {table.name: source for table in tables}


class StoreAccess(Struct, eq=False):
    """One batch's access to servers. After one failure it fails at once, so the parts of a batch wait only once."""

    stats: BatchStats
    deadline: float | None = None
    """The time, by `time.time`, at which a server is no longer waited for."""
    _failure: Unavailable | None = None

    def wait_for(self, ask: Callable[[T, float | None], R], wanted: T) -> R:
        """The result of `ask(wanted, deadline)`."""
        if self._failure:
            raise type(self._failure)(*self._failure.args)
        self.stats.lap("features")
        try:
            return ask(wanted, self.deadline)
        except Stale:  # That was quick, and says nothing of the other tables.
            raise
        except Unavailable as error:
            self._failure = error
            raise
        finally:
            self.stats.lap("fetch")


class TableReader(Struct, eq=False):
    """One batch's reader of tables, with the record of the live data that each request has read."""

    sources: Sources
    requests: Sequence[Request]
    access: StoreAccess
    filled_tables: Container[str] = ()
    """The live tables that had rows in training, and so must not be read before they have been loaded."""
    clocks: Index | None = None
    """The moment of each request in a log, as of which training reads log tables."""
    stale: dict[int, str] = {}
    """The reason that what a request has read may be out of date, by the request's position."""
    counts: dict[str, CounterReads] = {}
    """The rows that each request has read of each counter, by the counter's id."""
    versioned_rows: dict[str, list[tuple[Query, Rows]]] = {}
    """The rows that were read of each table that changes, by the table's name."""

    def resolve(self, queries: Sequence[Query]) -> Sequence[Rows]:
        """The rows for the queries of one level. Each source is called once, with all the queries that are for it."""
        by_source: dict[TableSource, list[Query]] = {}
        for query in queries:
            source = self.sources.get(query.table.name)
            if source is None:
                raise Unavailable(f"nothing here gives the rows of live table {query.table.name!r}")
            by_source.setdefault(source, []).append(query)
        if len(by_source) == 1:
            return next(iter(by_source)).resolve(queries, self)
        rows: dict[Query, Rows] = {}
        for source, of_source in by_source.items():
            rows.update(zip(of_source, source.resolve(of_source, self), strict=True))
        return [rows[query] for query in queries]

    def note_versions(self, queries: Sequence[Query], results: Sequence[Rows]) -> None:
        """Record some rows that have a `VERSION`."""
        for query, rows in zip(queries, results, strict=True):
            self.versioned_rows.setdefault(query.table.name, []).append((query, rows))

    def counter_readings(
        self, request: int, write_counts: WriteCounts = np.ndarray.tolist
    ) -> dict[str, Reading] | None:
        """What one request has read of each counter, if it has read any."""
        return {name: reads.reading(request, write_counts) for name, reads in self.counts.items()} or None

    def table_readings(self) -> Sequence[dict[str, TableReading]]:
        """What each request has read of each table that changes."""
        by_table = {name: readings_of(read, len(self.requests)) for name, read in self.versioned_rows.items()}
        return [
            {name: readings[request] for name, readings in by_table.items()} for request in range(len(self.requests))
        ]
