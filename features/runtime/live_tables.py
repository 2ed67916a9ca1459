"""The reading of live tables for one batch, with a record of which version of each row each request has read."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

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


class StaleKeys(NamedTuple):
    """The reasons that some of a query's rows may be out of date."""

    of_all: str | None
    by_position: Mapping[int, str] | None


def never_loaded(table: str) -> str:
    """The message for a table that had rows in training, and whose topic has never had a record."""
    return (
        f"live table {table!r} had rows in training, and its topic has never had one; run `rankstream table load "
        f"{table} FILE`, with a file that has no rows if it is meant to be empty"
    )


class LiveTables(Protocol):
    """A source of the rows of tables that change: the current ones, or those of a request's time."""

    @property
    def names(self) -> Collection[str]:
        """The tables that it has."""

    def refresh(self) -> None:
        """Take up the changes that have arrived. It is called once for each batch, before its first lookup."""

    def resolve(self, queries: Sequence[Query], through: Callable[[RowStore], RowStore]) -> Sequence[Rows]:
        """The rows for these queries. A store that has to be asked is asked `through` the batch's deadline."""

    def is_loaded(self, name: str) -> bool:
        """Whether a table has ever been given rows, or declared empty."""
        return True

    def stale_keys(self, query: Query) -> StaleKeys | None:
        """Which rows of a query that was resolved are only the last known ones."""
        return None


class LiveLookups(Lookups):
    """One batch's lookups, with live tables. `check_loaded` raises for a table that should have been loaded."""

    def __init__(
        self,
        fixed: Lookups,
        tables: LiveTables,
        through: Callable[[RowStore], RowStore],
        size: int,
        check_loaded: Callable[[str], None],
    ) -> None:
        self.stale: dict[int, str] = {}
        """The reason that what a request has read may be out of date, by the request's position."""
        self._fixed, self._tables, self._through, self._size = fixed, tables, through, size
        self._check_loaded = check_loaded
        self._read: dict[str, list[tuple[Query, Rows]]] = defaultdict(list)

    def resolve(self, queries: Sequence[Query]) -> Sequence[Rows]:
        names = self._tables.names
        live = [query for query in queries if query.table.name in names]
        if not live:
            return self._fixed.resolve(queries)
        if not self._read:
            self._tables.refresh()
        results = self._tables.resolve(live, self._through)
        for query, rows in zip(live, results, strict=True):
            if not self._tables.is_loaded(query.table.name):
                self._check_loaded(query.table.name)
            self._read[query.table.name].append((query, rows))
            stale_keys = self._tables.stale_keys(query)
            if stale_keys:
                self._note_stale(query, stale_keys)
        if len(live) == len(queries):
            return results
        found, fixed = iter(results), iter(self._fixed.resolve([q for q in queries if q.table.name not in names]))
        return [next(found if query.table.name in names else fixed) for query in queries]

    def _note_stale(self, query: Query, stale_keys: StaleKeys) -> None:
        owners = query.requests().tolist()
        if stale_keys.of_all:
            askers = (owner for owner, key in zip(owners, query.keys, strict=True) if key is not None)
            self.stale |= dict.fromkeys(askers, stale_keys.of_all)
        for position, reason in (stale_keys.by_position or {}).items():
            self.stale[owners[position]] = reason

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
