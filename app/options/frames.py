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


Source = Location | Frame
"""A path, a URL, or a table in memory."""


@contextmanager
def as_file(source: Location | Frame, is_keyed: bool = False) -> Iterator[Path]:
    """A local file or folder with the source's content. A table that `is_keyed` may have its key as its index."""
    if isinstance(source, str | os.PathLike):
        with local_copy(source) as path:
            yield path
        return
    with tempfile.TemporaryDirectory(prefix="rankstream-") as folder:
        path = Path(folder, "table.parquet")
        if hasattr(type(source), "write_parquet"):  # Arrow cannot write the categories of Polars.
            source.write_parquet(path)  # type: ignore[attr-defined]
        else:
            pyarrow.parquet.write_table(_to_arrow(source, is_keyed), path)
        try:
            yield path
        except DataError as error:
            raise DataError(str(error).replace(str(path), "the table")) from None


def _to_arrow(frame: Any, is_keyed: bool) -> Any:
    if not hasattr(frame, "__arrow_c_stream__"):
        raise DataError(f"expected a path, a DataFrame or an Arrow table, and got {type(frame).__name__}")
    try:
        table = pyarrow.table(_with_plain_columns(frame) if hasattr(frame, "iloc") else frame)
    except (pyarrow.ArrowException, TypeError, ValueError) as error:
        raise DataError(f"the table cannot be read: {'; '.join(map(str, error.args))}") from None
    # A pandas index of numbers with no name is only the rows' old order. Any other is most likely the key.
    metadata = table.schema.pandas_metadata or {}
    index = [name for name in metadata.get("index_columns", ()) if isinstance(name, str)]
    texts = [name for name in index if is_keyed and not pyarrow.types.is_integer(table[name].type)]
    keys = [name for name in index if name in texts or not name.startswith("__index_level_")]
    table = table.select([*keys, *(name for name in table.column_names if name not in index)])
    for named in (entry for entry in metadata.get("index_columns", ()) if isinstance(entry, dict) and entry["name"]):
        table = table.add_column(0, named["name"], pyarrow.array(range(named["start"], named["stop"], named["step"])))
    return table.replace_schema_metadata()


def _with_plain_columns(frame: Any) -> Any:
    """A pandas DataFrame in which sparse columns are dense, bands and periods are text, and durations are seconds."""
    import pandas

    frame = frame.copy(deep=False)
    for position, kind in enumerate(frame.dtypes):
        cells = frame.iloc[:, position]
        values_kind = kind.categories.dtype if isinstance(kind, pandas.CategoricalDtype) else kind
        if isinstance(kind, pandas.SparseDtype):
            frame.isetitem(position, cells.sparse.to_dense())
        elif isinstance(values_kind, pandas.IntervalDtype | pandas.PeriodDtype):
            frame.isetitem(position, cells.astype(object).map(str, na_action="ignore"))
        elif values_kind.kind == "m":
            frame.isetitem(position, cells.dt.total_seconds())
    return frame
