"""The blobs that training makes itself: the statistics of a text column, and text models."""

from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

import msgspec
import pyarrow.parquet

from rankstream.features.columns.frame import REVISION
from rankstream.features.graph.sources import Blob
from rankstream.features.transforms.search import StatisticsBlob
from rankstream.models.text.built_ins import ModelBlob
from rankstream.offline.materialize.text_model_files import read_text_model


def derive_blob(op: Blob, cells_of: Callable[[str, str], Iterable[Any]]) -> bytes | None:
    """A blob's content, or `None` if it is a user's own file. `cells_of` takes the names of a table and a column."""
    if isinstance(op, StatisticsBlob):
        return op.build(cells_of(op.table, op.column), REVISION)
    return msgspec.msgpack.encode(read_text_model(op.source)[0]) if isinstance(op, ModelBlob) else None


def packaged_cells(file: IO[bytes], column: str) -> Iterator[Any]:
    """The cells of one column of a package's table. It closes the file."""
    with file:
        for batch in pyarrow.parquet.ParquetFile(file).iter_batches(columns=[column]):
            yield from batch[0].to_pylist()
