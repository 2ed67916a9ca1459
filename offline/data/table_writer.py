"""The writing of a table in a package's form."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from rankstream.features.graph.tables import Table
from rankstream.models.packages.manifest import TableInfo
from rankstream.models.packages.table_file import ROWS_PER_GROUP, schema, table_info
from rankstream.offline.data.files import DataError
from rankstream.offline.data.table_cells import cast_columns
from rankstream.offline.data.table_reader import read_table


def write_table(chunks: Iterable[Sequence[Any]], table: Table, target: Path) -> TableInfo:
    """Write a table from chunks, each with the key's columns and then the declared ones."""
    layout, row_count = schema(table), 0
    with pyarrow.parquet.ParquetWriter(target, layout, compression="zstd") as writer:
        for chunk in chunks:
            batch = pyarrow.record_batch(cast_columns(chunk, table), layout)
            writer.write_batch(batch, ROWS_PER_GROUP)
            row_count += len(batch)
    return table_info(table, row_count)


def convert_table(source: Path, table: Table, target: Path, until: int | None = None) -> TableInfo:
    """Write a user's table file in a package's form, with the versions from before `until`."""
    with read_table(source, table.columns, table.key or ()) as file:
        file.check_keys()
        info = write_table((batch.columns for batch in file.rows(until)), table, target)
    if not info.rows:
        raise DataError(
            f"{source} has no rows" + (" from before the end of training" if file.validity and until else "")
        )
    return info
