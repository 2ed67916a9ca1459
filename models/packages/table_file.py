"""A table as a package stores it: Parquet, with the key's parts as text in the first columns."""

from collections.abc import Iterator, Sequence
from typing import IO, Any

import pyarrow
import pyarrow.parquet

from rankstream.features.columns.keys import Key, join_key
from rankstream.features.columns.types import DataType, Embedding, data_type, list_of
from rankstream.features.graph.tables import Table
from rankstream.features.runtime.row_cache import Row
from rankstream.models.packages.limits import MAX_ROW_GROUP_BYTES, MAX_TABLE_BYTES
from rankstream.models.packages.manifest import TableInfo

ROWS_PER_GROUP = 10_000
"""Readers stream a table one group at a time."""

TABLE_ERRORS = (ValueError, OSError, pyarrow.ArrowException)

_SCALARS = {"str": pyarrow.string(), "int": pyarrow.int64(), "float": pyarrow.float64(), "bool": pyarrow.bool_()}


def _arrow_type(name: str) -> Any:
    """From `type_name`'s."""
    outer, _, inner = name.removesuffix("]").partition("[")
    if outer == "list" and name.count("[") < 10:
        return pyarrow.list_(_arrow_type(inner))
    return pyarrow.list_(pyarrow.float32()) if outer == "embedding" else _SCALARS.get(name, pyarrow.null())


def type_name(column: DataType) -> str:
    """The name of a column's type in a manifest."""
    if column.item:
        return f"list[{type_name(column.item)}]"
    return f"embedding[{column.size}]" if column.size else str(column.annotation.__name__)


def named_type(name: str) -> DataType:
    """The inverse of `type_name`."""
    outer, _, inner = name.removesuffix("]").partition("[")
    if outer == "list":
        return list_of(named_type(inner))
    return data_type(Embedding(int(inner)) if inner else {"int": int, "float": float, "bool": bool}.get(name, str))


def schema(table: Table) -> Any:
    """The Arrow schema of a table's file."""
    keys = [(f"<key {part + 1}>", pyarrow.string()) for part in range(table.key_size)]
    return pyarrow.schema(keys + [(name, _arrow_type(type_name(column))) for name, column in table.columns.items()])


def table_info(table: Table, rows: int) -> TableInfo:
    """The manifest's record of a table."""
    return TableInfo(table.key_size, {name: type_name(kind) for name, kind in table.columns.items()}, rows)


def open_table(file: IO[bytes], info: TableInfo) -> Any:
    """A table's Parquet file.

    It raises one of `TABLE_ERRORS`, in bounded memory, unless that fits `info` and the limits.
    """
    parquet = pyarrow.parquet.ParquetFile(file)
    groups = list(map(parquet.metadata.row_group, range(parquet.num_row_groups)))
    found = [(field.name, field.type) for field in parquet.schema_arrow]
    keys, columns = {kind for _, kind in found[: info.key_size]}, found[info.key_size :]
    listed = [(name, _arrow_type(kind)) for name, kind in info.columns.items()]
    if sum(group.num_rows for group in groups) != info.rows or columns != listed or keys != {pyarrow.string()}:
        raise ValueError("its rows or columns are not those that the manifest lists")
    _check_sizes([group.total_byte_size + 8 * group.num_rows * group.num_columns for group in groups])
    # This raises for a column's damaged metadata, on which `group.column` aborts the process.
    parquet.scan_contents()
    # A list of equal values takes a few bytes in the file, and up to eight for each value in memory.
    values = (sum(group.column(column).num_values for column in range(group.num_columns)) for group in groups)
    _check_sizes([group.total_byte_size + 8 * count for group, count in zip(groups, values, strict=True)])
    return parquet


def _check_sizes(groups: Sequence[int]) -> None:
    largest = max(groups, default=0)
    for part, size, limit in (("it", sum(groups), MAX_TABLE_BYTES), ("a row group", largest, MAX_ROW_GROUP_BYTES)):
        if size > limit:
            raise ValueError(f"{part} unpacks to {size} bytes; the limit is {limit}")


def row_groups(file: IO[bytes], info: TableInfo) -> Iterator[Any]:
    """The rows of a table's file, as Arrow tables of one group each."""
    parquet = open_table(file, info)
    for group in range(parquet.num_row_groups):
        yield parquet.read_row_group(group, use_threads=False)


def keys_of(rows: Any, info: TableInfo) -> Sequence[Any]:
    """The key of each row of an Arrow table."""
    return join_key([rows.column(part).to_pylist() for part in range(info.key_size)])


class LoadedTable:
    """A whole table in memory, for ranking with no Redis."""

    def __init__(self, content: bytes, info: TableInfo) -> None:
        rows = open_table(pyarrow.BufferReader(content), info).read(use_threads=False)
        rows.validate(full=True)
        self._positions = {key: position for position, key in enumerate(keys_of(rows, info))}
        self._values = rows.select(list(info.columns)).combine_chunks()

    def rows(self, keys: Sequence[Key]) -> list[Row | None]:
        """The row of each key, or `None` where the table has none."""
        positions = list(map(self._positions.get, keys))
        known = [position for position in positions if position is not None]
        if not known:
            return [None] * len(keys)
        known_rows = self._values.take(pyarrow.array(known, pyarrow.int64()))
        found = iter(known_rows.to_pylist())
        return [None if position is None else next(found, {}) for position in positions]
