"""The blobs that training makes itself: those of a table's column, and text models."""

from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

import msgspec
import pyarrow.parquet

from rankstream.features.columns.frame import REVISION
from rankstream.features.graph.sources import Blob, ColumnBlob
from rankstream.models.text.built_ins import ModelBlob
from rankstream.offline.materialize.text_model_files import read_text_model


def derive_blob(op: Blob, cells_of: Callable[[str, str], Iterable[tuple[Any, Any]]]) -> bytes | None:
    """A blob's content, or `None` if it is a user's own file. `cells_of` takes the names of a table and a column."""
    if isinstance(op, ColumnBlob):
        return op.build(cells_of(op.table, op.column), REVISION)
    return msgspec.msgpack.encode(read_text_model(op.source)[0]) if isinstance(op, ModelBlob) else None


def packaged_cells(file: IO[bytes], column: str) -> Iterator[tuple[Any, Any]]:
    """The cells of one column of a package's table, each after the first part of its key. It closes the file."""
    with file:
        table = pyarrow.parquet.ParquetFile(file)
        for batch in table.iter_batches(columns=[table.schema_arrow.names[0], column]):
            yield from zip(batch[0].to_pylist(), batch[1].to_pylist(), strict=True)
