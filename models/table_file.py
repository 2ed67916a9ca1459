"""A table as a package stores it: Parquet, with the key's parts as text in the first columns."""

from collections.abc import Iterator, Sequence
from typing import IO, Any

import pyarrow
import pyarrow.parquet

from rankstream.features.cache import Row
from rankstream.features.datatypes import DataType
from rankstream.features.tables import Key, Table, join_key
from rankstream.models.limits import MAX_ROW_GROUP_BYTES, MAX_TABLE_BYTES
from rankstream.models.manifest import TableInfo

ROWS_PER_GROUP = 10_000
"""Readers stream a table one group at a time."""

TABLE_ERRORS = (ValueError, OSError, pyarrow.ArrowException)

_SCALARS = {str: pyarrow.string(), int: pyarrow.int64(), float: pyarrow.float64(), bool: pyarrow.bool_()}


def arrow_type(column: DataType) -> Any:
    if column.item:
        return pyarrow.list_(arrow_type(column.item))
    return pyarrow.list_(pyarrow.float32()) if column.size else _SCALARS[column.annotation]


def type_name(column: DataType) -> str:
    """As the manifest records it."""
    if column.item:
        return f"list[{type_name(column.item)}]"
    return f"embedding[{column.size}]" if column.size else str(column.annotation.__name__)


def schema(table: Table) -> Any:
    keys = [(f"<key {part + 1}>", pyarrow.string()) for part in range(table.key_size)]
    return pyarrow.schema(keys + [(name, arrow_type(column)) for name, column in table.columns.items()])


def table_info(table: Table, rows: int) -> TableInfo:
    return TableInfo(table.key_size, {name: type_name(kind) for name, kind in table.columns.items()}, rows)


def open_table(file: IO[bytes], info: TableInfo) -> Any:
    """Raises one of TABLE_ERRORS, before it unpacks a row, unless the file fits `info` and the limits."""
    parquet = pyarrow.parquet.ParquetFile(file)
    groups = list(map(parquet.metadata.row_group, range(parquet.num_row_groups)))
    if sum(group.num_rows for group in groups) != info.rows or parquet.schema_arrow.names[info.key_size :] != [
        *info.columns
    ]:
        raise ValueError("its rows or columns are not those that the manifest lists")
    # A run of equal values takes a few bytes in the file, and up to eight for each value in memory.
    sizes = [
        group.total_byte_size + 8 * sum(group.column(column).num_values for column in range(group.num_columns))
        for group in groups
    ]
    for part, size, limit in (
        ("it", sum(sizes), MAX_TABLE_BYTES),
        ("a row group", max(sizes, default=0), MAX_ROW_GROUP_BYTES),
    ):
        if size > limit:
            raise ValueError(f"{part} unpacks to {size} bytes; the limit is {limit}")
    return parquet


def row_groups(file: IO[bytes], info: TableInfo) -> Iterator[Any]:
    parquet = open_table(file, info)
    for group in range(parquet.num_row_groups):
        yield parquet.read_row_group(group, use_threads=False)


def keys_of(rows: Any, info: TableInfo) -> Sequence[Any]:
    return join_key([rows.column(part).to_pylist() for part in range(info.key_size)])


class LoadedTable:
    """A whole table in memory, for ranking with no Redis."""

    def __init__(self, content: bytes, info: TableInfo) -> None:
        rows = open_table(pyarrow.BufferReader(content), info).read(use_threads=False)
        self._positions = {key: position for position, key in enumerate(keys_of(rows, info))}
        self._values = rows.select(list(info.columns)).combine_chunks()

    def rows(self, keys: Sequence[Key]) -> list[Row | None]:
        positions = [self._positions.get(key) for key in keys]
        known = pyarrow.array([position for position in positions if position is not None], pyarrow.int64())
        found = iter(self._values.take(known).to_pylist())
        return [None if position is None else next(found, {}) for position in positions]
