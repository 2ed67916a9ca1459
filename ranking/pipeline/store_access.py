"""One batch's access to tables and counters, under one deadline."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from msgspec import Struct

from rankstream.features.columns.keys import Key
from rankstream.features.columns.layouts import Rows
from rankstream.features.errors import Stale, Unavailable
from rankstream.features.graph.counters import CounterRow, CounterTable
from rankstream.features.graph.tables import Query
from rankstream.features.runtime.counters import CounterKeys
from rankstream.features.runtime.live_tables import never_loaded
from rankstream.features.runtime.row_cache import Row, RowStore
from rankstream.ranking.pipeline.context import Context
from rankstream.ranking.pipeline.stats import BatchStats

T = TypeVar("T")
R = TypeVar("R")


class StoreAccess(Struct, eq=False):
    """A reader of a context's stores. After one failure it fails at once, so the parts of a batch wait only once.

    Its deadline is by `time.time`.
    """

    _context: Context
    stats: BatchStats
    _deadline: float | None = None
    _failure: Unavailable | None = None

    def resolve(self, queries: Sequence[Query]) -> Sequence[Rows]:
        """The rows of some tables, from the cache where it has them."""
        for query in queries:
            if query.table.name not in self._context.tables.cache_keys:
                raise Unavailable(f"nothing here gives the rows of live table {query.table.name!r}")
            self.stats.keys_asked += query.size
        return self._context.tables.resolve(queries, self)

    def fetch(
        self, wanted: Mapping[str, Sequence[Key]], deadline: float | None = None
    ) -> Mapping[str, Sequence[Row | None]]:
        """The rows that the cache lacks."""
        self.stats.keys_missed += sum(map(len, wanted.values()))
        return self._wait_for(self._context.rows.fetch, wanted)

    def through(self, store: RowStore) -> RowStore:
        """Another store of rows, under the same deadline."""
        return _Waited(store, self._wait_for)

    def read(self, wanted: CounterKeys, deadline: float | None = None) -> Sequence[Sequence[CounterRow]]:
        """The rows of some counters."""
        assert self._context.counters
        return self._wait_for(self._context.counters.read, wanted)

    def why_stale(self, table: CounterTable, time_ms: int) -> str | None:
        """The reason that a counter's rows may be wrong for a request of this time, if there is one."""
        assert self._context.counters
        return self._context.counters.why_stale(table, time_ms)

    def check_loaded(self, table: str) -> None:
        """Refuse to read a live table that was never loaded, if the package expects it to have rows."""
        if self._context.package and self._context.manifest.expects_rows(table):
            raise Unavailable(never_loaded(table))

    def _wait_for(self, ask: Callable[[T, float | None], R], wanted: T) -> R:
        if self._failure:
            raise type(self._failure)(*self._failure.args)
        self.stats.lap("features")
        try:
            return ask(wanted, self._deadline)
        except Stale:  # That was quick, and says nothing of the other tables.
            raise
        except Unavailable as error:
            self._failure = error
            raise
        finally:
            self.stats.lap("fetch")


class _Waited(Struct):
    store: RowStore
    wait_for: Callable[..., Any]

    def fetch(self, wanted: Mapping[str, Sequence[Key]], deadline: float | None = None) -> Any:
        return self.wait_for(self.store.fetch, wanted)
