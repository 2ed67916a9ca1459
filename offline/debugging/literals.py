"""The computing of features from requests and tables that are written out in Python, for tests."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rankstream.features.columns.frame import Constants
from rankstream.features.columns.keys import Key
from rankstream.features.columns.values import as_text
from rankstream.features.errors import RankstreamError, suggest
from rankstream.features.graph.counters import CounterRow, CounterTable, Leaderboard
from rankstream.features.graph.sources import Blob
from rankstream.features.runtime.batch import FeatureBatch
from rankstream.features.runtime.cached_tables import LiteralTables
from rankstream.features.runtime.counter_reads import CounterRows
from rankstream.features.runtime.counters import CounterKeys, Counters
from rankstream.features.runtime.row_cache import Row
from rankstream.features.runtime.sources import from_source
from rankstream.offline.materialize.derived_blobs import derive_blob
from rankstream.ranking.algorithms.algorithm import Algorithm
from rankstream.ranking.messages.requests import AnyRequest
from rankstream.ranking.pipeline.batch import Batch
from rankstream.ranking.pipeline.binding import Parameters, bind
from rankstream.ranking.pipeline.program import compile_features
from rankstream.ranking.pipeline.runner import THROUGH_FEATURES, run

Tables = Mapping[str, Mapping[Any, Mapping[str, Any]]]
"""The rows of each table, by key. What is left out is missing."""

TIMESTAMP = 1_767_225_600_000
"""The time of a request that gives none: 2026-01-01 UTC."""


class LiteralCounters(Counters):
    """Counters whose rows are given as dicts, by key."""

    def __init__(self, rows: Mapping[str, Mapping[Key, Row]]) -> None:
        self._rows = rows

    def read(self, wanted: CounterKeys, deadline: float | None = None) -> Sequence[CounterRows]:
        return [[self._row(table, key) for key in keys_at.each_key()] for table, keys_at in wanted.items()]

    def _row(self, table: CounterTable, key: Key) -> CounterRow:
        row = self._rows.get(table.name, {}).get(key, {})
        if isinstance(table, Leaderboard):
            return row.get("leaders") or ()
        if table.size:
            return row.get("actions") or ()
        return [row.get(name) or 0 for name in table.columns]


class Literals:
    """An evaluator whose tables, counters and blobs are given as Python values."""

    def __init__(
        self,
        algorithm: Algorithm,
        names: Iterable[str] | None = None,
        tables: Tables | None = None,
        blobs: Mapping[str, bytes] | None = None,
        hyperparameters: Mapping[str, Any] | None = None,
    ) -> None:
        settings = algorithm.hyperparameters(hyperparameters)
        self._tables = {name: _checked_rows(algorithm, name, rows) for name, rows in (tables or {}).items()}
        self._program = compile_features(
            algorithm, settings, algorithm.features_on(settings) if names is None else names
        )
        self._blobs = dict(blobs or {})
        for op in self._program.plan.blob_ops:
            if op.name not in self._blobs:
                self._blobs[op.name] = self._derived(op)
        self.restart()

    def restart(self) -> None:
        """Drop all that was memoized."""
        program = self._program
        sources = LiteralTables(program.plan.columns, self._tables).as_sources()
        sources |= from_source(LiteralCounters(self._tables), program.algorithm.counter_tables)
        self.bound = bind(program, sources, Parameters(Constants(program.settings.values, self._blobs.__getitem__)))

    def decode(self, request: Mapping[str, Any]) -> AnyRequest:
        """A request in the graph's types."""
        return self._program.decoder.convert({"id": 1, "timestamp": TIMESTAMP, "actions": [{"id": "a"}], **request})

    def evaluate(self, requests: Sequence[AnyRequest]) -> FeatureBatch:
        """The outputs for these requests."""
        return run(Batch.of(self.bound, requests), THROUGH_FEATURES).features

    def values(self, name: str, request: Mapping[str, Any]) -> list[Any]:
        """One output for each of a request's actions."""
        return list(self.evaluate([self.decode(request)]).values(name))

    def _derived(self, op: Blob) -> bytes:
        content = derive_blob(op, self._cells)
        if content is None:
            raise RankstreamError(f"give the blob {op.name!r}, as blobs={{NAME: bytes}}")
        return content

    def _cells(self, table: str, column: str) -> Iterable[tuple[Key, Any]]:
        return ((key, row[column]) for key, row in self._tables.get(table, {}).items())


def _checked_rows(algorithm: Algorithm, name: str, rows: Mapping[Any, Mapping[str, Any]]) -> dict[Key, Row]:
    """A table's rows with keys as text, and with every column."""
    declared = algorithm.graph.tables
    if name not in declared:
        raise RankstreamError(f"there is no table {name!r}; {suggest(name, declared)}")
    blank = dict.fromkeys(declared[name].columns)
    for column in {column for row in rows.values() for column in row} - blank.keys():
        raise RankstreamError(f"table {name!r} has no column {column!r}; {suggest(column, blank)}")
    return {_key(key): {**blank, **row} for key, row in rows.items()}


def _key(key: Any) -> Any:
    return tuple(map(as_text, key)) if isinstance(key, tuple) else as_text(key)
