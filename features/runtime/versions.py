"""The versions of the rows of tables that change, by which an audit records what a request has read."""

from collections.abc import Sequence
from itertools import pairwise

import msgspec
import numpy as np

from rankstream.features.columns.layouts import Rows
from rankstream.features.columns.types import FLOAT, Array, DataType
from rankstream.features.graph.tables import Query, Table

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


def readings_of(read: Sequence[tuple[Query, Rows]], request_count: int) -> list[TableReading]:
    """What each request of a batch has read of one table, from the batch's queries and their rows."""
    readings = [TableReading([], []) for _ in range(request_count)]
    for query, rows in read:
        found: slice | Array = slice(None)
        has_unknown_keys = np.count_nonzero(rows.ids) < len(rows.ids)
        if has_unknown_keys:
            found = rows.ids != 0
            _note_unknown_keys(query, rows.ids == 0, readings)
        versions = rows.field(VERSION).floats()[found]
        if request_count == 1:
            readings[0].versions.extend(versions.astype(np.int64).tolist())
            continue
        owners = query.requests()[found]
        order = owners.argsort(kind="stable")
        in_order = versions[order].astype(np.int64).tolist()
        bounds = owners[order].searchsorted(range(request_count + 1)).tolist()
        for reading, (start, end) in zip(readings, pairwise(bounds), strict=True):
            reading.versions.extend(in_order[start:end])
    return readings


def _note_unknown_keys(query: Query, is_unknown: Array, readings: Sequence[TableReading]) -> None:
    owners = query.requests()
    for position in np.flatnonzero(is_unknown).tolist():
        key = query.keys[position]
        if key is not None:
            readings[owners[position]].unknown.append(key)
