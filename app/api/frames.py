"""The tables that callers hold in memory: pandas, Polars and Arrow, and any other with Arrow's stream interface."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import pyarrow
import pyarrow.parquet

from rankstream.offline.data.files import DataError
from rankstream.offline.data.remote import Location, local_copy


class Frame(Protocol):
    """A pandas or Polars DataFrame, or an Arrow table."""

    def __arrow_c_stream__(self, requested_schema: object = None) -> object: ...


@contextmanager
def as_file(source: Location | Frame) -> Iterator[Path]:
    """A local file or folder with the source's content."""
    if isinstance(source, str | os.PathLike):
        with local_copy(source) as path:
            yield path
        return
    with tempfile.TemporaryDirectory(prefix="rankstream-") as folder:
        pyarrow.parquet.write_table(_to_arrow(source), path := Path(folder, "table.parquet"))
        try:
            yield path
        except DataError as error:
            raise DataError(str(error).replace(str(path), "the table")) from None


def _to_arrow(frame: Any) -> Any:
    if not hasattr(frame, "__arrow_c_stream__"):
        raise DataError(f"expected a path, a DataFrame or an Arrow table, and got {type(frame).__name__}")
    try:
        table = pyarrow.table(frame)
    except (pyarrow.ArrowException, ValueError) as error:
        raise DataError(f"the table cannot be read: {'; '.join(map(str, error.args))}") from None
    # A pandas index with no name is only the rows' old numbers. One with a name is most likely the key.
    metadata = table.schema.pandas_metadata or {}
    index = [name for name in metadata.get("index_columns", ()) if isinstance(name, str)]
    keys = [name for name in index if not name.startswith("__index_level_")]
    table = table.select([*keys, *(name for name in table.column_names if name not in index)])
    for named in (entry for entry in metadata.get("index_columns", ()) if isinstance(entry, dict) and entry["name"]):
        table = table.add_column(0, named["name"], pyarrow.array(range(named["start"], named["stop"], named["step"])))
    # Parquet cannot be written from the categories of Polars.
    columns = (_decoded(column) if pyarrow.types.is_dictionary(column.type) else column for column in table.columns)
    return pyarrow.table(list(columns), names=table.column_names)


def _decoded(column: Any) -> Any:
    kind = column.type.value_type
    kind = pyarrow.large_string() if kind == pyarrow.string_view() else kind
    return pyarrow.chunked_array([chunk.dictionary.cast(kind).take(chunk.indices) for chunk in column.chunks], kind)
