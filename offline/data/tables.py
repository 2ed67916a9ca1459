"""Turns a user's table file into a package's: only the declared columns, in their declared types."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.compute
import pyarrow.parquet

from rankstream.features.datatypes import DataType
from rankstream.features.errors import brief
from rankstream.features.tables import Table
from rankstream.models.packages.manifest import TableInfo
from rankstream.models.packages.table_file import ROWS_PER_GROUP, schema, table_info
from rankstream.offline.data.csv_table import find_columns, read_csv
from rankstream.offline.data.files import DataError

SUFFIXES = (".parquet", ".csv", ".tsv", ".csv.gz", ".tsv.gz")


def find_table(data: Path, name: str) -> Path:
    names = {f"{name}{suffix}".casefold() for suffix in SUFFIXES}
    found = [path for path in sorted((data / "tables").glob("*")) if path.name.casefold() in names]
    if not found:
        raise DataError(f"table {name!r} needs {data / 'tables' / name}.parquet or .csv")
    if len(found) > 1:
        raise DataError(f"table {name!r} could be {' or '.join(map(str, found))}; keep one")
    return found[0]


def convert_table(source: Path, table: Table, target: Path) -> TableInfo:
    is_parquet = source.suffix.lower() == ".parquet"
    chunks = _read_parquet(source, table) if is_parquet else read_csv(source, table, ROWS_PER_GROUP)
    try:
        info = write_table(chunks, table, target)
    except (pyarrow.ArrowException, ValueError, OSError) as error:
        raise DataError(f"{source}: {error}") from None
    if not info.rows:
        raise DataError(f"{source} has no rows")
    return info


def write_table(chunks: Iterable[list[Any]], table: Table, target: Path) -> TableInfo:
    """Each chunk holds the key's columns, then the declared ones. Only the keys stay in memory."""
    layout = schema(table)
    types: list[DataType | None] = [*[None] * table.key_size, *table.columns.values()]
    keys, rows = [], 0
    with pyarrow.parquet.ParquetWriter(target, layout, compression="zstd") as writer:
        for chunk in chunks:
            columns = [_cast(*column, rows) for column in zip(chunk, layout, types, strict=True)]
            batch = pyarrow.record_batch(columns, layout)
            writer.write_batch(batch, ROWS_PER_GROUP)
            keys.append(batch.select(range(table.key_size)))
            rows += len(batch)
    if keys:
        names = layout.names[: table.key_size]
        counts = pyarrow.Table.from_batches(keys).group_by(names, use_threads=False).aggregate([([], "count_all")])
        if len(counts) < rows:
            repeated = counts.filter(pyarrow.compute.field("count_all") > 1).slice(0, 1).to_pylist()[0]
            raise ValueError(f"the key {', '.join(brief(repeated[name]) for name in names)} is in several rows")
    return table_info(table, rows)


def _cast(values: Any, field: Any, declared: DataType | None, first_row: int) -> Any:
    """`declared` is `None` for a key."""
    try:
        if isinstance(values, list):
            values = pyarrow.array(values, field.type)
        if pyarrow.types.is_timestamp(values.type) or pyarrow.types.is_date(values.type):
            if field.type != pyarrow.string():
                values = values.cast(pyarrow.timestamp("ms"), safe=False).cast(pyarrow.int64())
        elif pyarrow.types.is_floating(values.type) and field.type == pyarrow.string():
            values = values.cast(pyarrow.int64())  # pandas stores integers with a gap as floats.
        values = values.cast(field.type)
    except pyarrow.ArrowException as error:
        raise ValueError(f"column {field.name!r} is not {declared or 'strings or integers'}: {error}") from None
    if declared is None and values.null_count:
        raise ValueError(f"row {first_row + 1 + values.is_null().index(True).as_py()} has no key")
    if declared and declared.size:
        lengths = pyarrow.compute.list_value_length(values).drop_null()
        if wrong := set(lengths.unique().to_pylist()) - {declared.size}:
            raise ValueError(f"column {field.name!r} is {declared}, but a row has {wrong.pop()} numbers")
        if values.flatten().null_count:
            raise ValueError(f"column {field.name!r} has a vector with a missing number")
    return values


def _read_parquet(source: Path, table: Table) -> Iterator[list[Any]]:
    file = ParquetColumns(source)
    yield from file.read([file.header[position] for position in find_columns(source, file.header, table)])


class ParquetColumns:
    """As pandas shows them. It puts a named index first, but stores it last, or as a range if it is evenly spaced."""

    def __init__(self, path: Path) -> None:
        self._file = pyarrow.parquet.ParquetFile(path)
        self._stored = [name for name in self._file.schema_arrow.names if not name.startswith("__index_level_")]
        indexes = (self._file.schema_arrow.pandas_metadata or {}).get("index_columns", ())
        ranges = (index for index in indexes if isinstance(index, dict) and index["name"])
        self._ranges = {index["name"]: range(index["start"], index["stop"], index["step"]) for index in ranges}
        named = [name for name in indexes if name in self._stored]
        self.header: list[str] = list(dict.fromkeys([*self._ranges, *named, *self._stored]))

    def read(self, names: Sequence[str]) -> Iterator[list[Any]]:
        done, stored = 0, self._stored
        for batch in self._file.iter_batches(ROWS_PER_GROUP, columns=[name for name in stored if name in names]):
            rows = slice(done, done := done + len(batch))
            yield [batch.column(name) if name in stored else pyarrow.array(self._ranges[name][rows]) for name in names]
