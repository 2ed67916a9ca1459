"""The computing of features from requests and tables that are written out in Python, for tests."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from rankstream.features.columns.frame import Constants
from rankstream.features.columns.keys import Key
from rankstream.features.columns.values import as_text
from rankstream.features.errors import RankstreamError, suggest
from rankstream.features.graph.counters import CounterRow, CounterTable
from rankstream.features.runtime.batch import FeatureBatch
from rankstream.features.runtime.counters import CounterKeys, CounterStore
from rankstream.features.runtime.evaluator import Evaluator
from rankstream.features.runtime.row_cache import CachedTables, Row
from rankstream.offline.materialize.derived_blobs import derive_blob
from rankstream.ranking.algorithms.algorithm import Algorithm
from rankstream.ranking.messages.requests import AnyRequest
from rankstream.ranking.pipeline.batch import Batch
from rankstream.ranking.pipeline.context import bare_context
from rankstream.ranking.pipeline.runner import THROUGH_FEATURES, run

Tables = Mapping[str, Mapping[Any, Mapping[str, Any]]]
"""The rows of each table, by key. What is left out is missing."""

TIMESTAMP = 1_767_225_600_000
"""The time of a request that gives none: 2026-01-01 UTC."""


class Literals(CounterStore):
    """An evaluator whose tables, counters and blobs are given as Python values."""

    def __init__(
        self,
        algorithm: Algorithm,
        names: Iterable[str] | None = None,
        tables: Tables | None = None,
        blobs: Mapping[str, bytes] | None = None,
        hyperparameters: Mapping[str, Any] | None = None,
    ) -> None:
        settings, declared = algorithm.hyperparameters(hyperparameters), algorithm.graph.tables
        self._tables: dict[str, dict[Any, Row]] = {}
        for name, rows in (tables or {}).items():
            if name not in declared:
                raise RankstreamError(f"there is no table {name!r}; {suggest(name, declared)}")
            blank = dict.fromkeys(declared[name].columns)
            for column in {column for row in rows.values() for column in row} - blank.keys():
                raise RankstreamError(f"table {name!r} has no column {column!r}; {suggest(column, blank)}")
            self._tables[name] = {_key(key): {**blank, **row} for key, row in rows.items()}
        self.plan = algorithm.plan(algorithm.features_on(settings) if names is None else names, settings)
        contents = dict(blobs or {})
        for op in (op for op in self.plan.blob_ops if op.name not in contents):
            content = derive_blob(
                op, lambda table, column: (row[column] for row in self._tables.get(table, {}).values())
            )
            if content is None:
                raise RankstreamError(f"give the blob {op.name!r}, as blobs={{NAME: bytes}}")
            contents[op.name] = content
        self._constants = partial(Constants, settings.values, contents.__getitem__)
        self._context = bare_context(algorithm, settings, self)
        self.restart()

    def restart(self) -> None:
        """Drop all that was memoized."""
        evaluator, tables = Evaluator(self.plan, self._constants()), CachedTables(self.plan.columns)
        self._context = self._context.computing(evaluator, tables=tables, rows=self)

    def decode(self, request: Mapping[str, Any]) -> AnyRequest:
        """A request in the graph's types."""
        return self._context.decoder.convert({"id": 1, "timestamp": TIMESTAMP, "actions": [{"id": "a"}], **request})

    def evaluate(self, requests: Sequence[AnyRequest]) -> FeatureBatch:
        """The outputs for these requests."""
        return run(Batch.of(self._context, requests), THROUGH_FEATURES).features

    def values(self, name: str, request: Mapping[str, Any]) -> list[Any]:
        """One output for each of a request's actions."""
        return list(self.evaluate([self.decode(request)]).values(name))

    def read(self, wanted: CounterKeys, deadline: float | None = None) -> Sequence[Sequence[CounterRow]]:
        """The rows of some counters, as a `CounterStore` gives them."""

        def counter_row(table: CounterTable, key: Key) -> CounterRow:
            row = self._tables.get(table.name, {}).get(key, {})
            return row.get("actions") or () if table.size else [row.get(name) or 0 for name in table.columns]

        return [[counter_row(table, key) for key, _ in keys] for table, keys in wanted.items()]

    def fetch(
        self, wanted: Mapping[str, Sequence[Key]], deadline: float | None = None
    ) -> Mapping[str, Sequence[Row | None]]:
        """The rows of some tables, as a `RowStore` gives them."""
        return {name: list(map(self._tables.get(name, {}).get, keys)) for name, keys in wanted.items()}


def _key(key: Any) -> Any:
    return tuple(map(as_text, key)) if isinstance(key, tuple) else as_text(key)
