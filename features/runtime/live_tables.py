"""The reading of live tables for one batch, with a record of which version of each row each request has read."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Protocol

import msgspec
import numpy as np

from rankstream.features.columns.layouts import Rows
from rankstream.features.columns.types import FLOAT, DataType
from rankstream.features.graph.tables import Lookups, Query, Table
from rankstream.features.runtime.row_cache import RowStore

VERSION = "<version>"
"""The extra column of a live table's row that tells which record of its topic it is from."""
_MOST_PARTITIONS = 1_000


def version_of(partition: int, offset: int) -> int:
    """The number by which audits and a collected history name one record of a table's topic."""
    return offset * _MOST_PARTITIONS + partition % _MOST_PARTITIONS


def place_of(version: int) -> tuple[int, int]:
    """The partition and the offset of the record that a version names."""
    return version % _MOST_PARTITIONS, version // _MOST_PARTITIONS


def versioned_columns(table: Table) -> dict[str, DataType]:
    """A table's columns in a fixed order, with the version first."""
    return {VERSION: FLOAT, **dict(sorted(table.columns.items()))}


class TableReading(msgspec.Struct, frozen=True, omit_defaults=True):
    """What one request read of one live table."""

    versions: list[int]
    """The version of each row that it found."""
    unknown: list[str | tuple[str, ...]] = []
    """The keys that had no row."""


class LiveTables(Protocol):
    """A source of the rows of tables that change: the current ones, or those of a request's time."""

    @property
    def names(self) -> Collection[str]:
        """The tables that it has."""

    def refresh(self) -> None:
        """Take up the changes that have arrived. It is called once for each batch, before its first lookup."""

    def resolve(self, queries: Sequence[Query], through: Callable[[RowStore], RowStore]) -> Sequence[Rows]:
        """The rows for these queries. A store that has to be asked is asked `through` the batch's deadline."""


class LiveLookups(Lookups):
    """One batch's lookups, with live tables."""

    def __init__(self, fixed: Lookups, tables: LiveTables, through: Callable[[RowStore], RowStore], size: int) -> None:
        self._fixed, self._tables, self._through, self._size = fixed, tables, through, size
        self._read: dict[str, list[tuple[Query, Rows]]] = defaultdict(list)

    def resolve(self, queries: Sequence[Query]) -> Sequence[Rows]:
        names = self._tables.names
        if not (live := [query for query in queries if query.table.name in names]):
            return self._fixed.resolve(queries)
        if not self._read:
            self._tables.refresh()
        results = self._tables.resolve(live, self._through)
        for query, rows in zip(live, results, strict=True):
            self._read[query.table.name].append((query, rows))
        if len(live) == len(queries):
            return results
        found, fixed = iter(results), iter(self._fixed.resolve([q for q in queries if q.table.name not in names]))
        return [next(found if query.table.name in names else fixed) for query in queries]

    def readings(self) -> Sequence[Mapping[str, TableReading]]:
        """What each request has read, by table."""
        readings = [{name: TableReading([], []) for name in self._read} for _ in range(self._size)]
        for name, answered in self._read.items():
            for query, rows in answered:
                versions, owners = rows.field(VERSION).floats(), query.requests() if self._size > 1 else None
                if not rows.ids.all():
                    for at in np.flatnonzero(rows.ids == 0).tolist():
                        if (key := query.keys[at]) is not None:
                            readings[0 if owners is None else owners[at]][name].unknown.append(key)
                    versions, owners = versions[known := rows.ids != 0], owners if owners is None else owners[known]
                if owners is None:
                    readings[0][name].versions.extend(versions.astype(np.int64).tolist())
                    continue
                order = owners.argsort(kind="stable")
                listed, bounds = (
                    versions[order].astype(np.int64).tolist(),
                    owners[order].searchsorted(range(self._size + 1)).tolist(),
                )
                for number, reading in enumerate(readings):
                    reading[name].versions.extend(listed[bounds[number] : bounds[number + 1]])
        return readings
