"""The embedding of a table's text columns, with a sentence model in ONNX."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from rankstream.features.columns.types import data_type
from rankstream.models.text.transformer import Transformer
from rankstream.offline.data.files import DataError, replacing
from rankstream.offline.data.table_reader import read_table
from rankstream.offline.materialize.text_model_files import read_text_model
from rankstream.offline.progress import Progress, no_progress


def sentence_model(source: str) -> Transformer:
    """A model from a folder or from the Hugging Face Hub, which uses every core."""
    bundle, file = read_text_model(source)
    return Transformer(bundle, 0, str(file))


def embed_table(
    source: Path, output: Path, columns: Mapping[str, str], model: Transformer, progress: Progress = no_progress
) -> dict[str, int]:
    """Write Parquet with all of the source's columns. `columns` maps new ones to their text. A blank gives null."""
    counts, writer = {"rows": 0, "size": len(model.embed(["size"])[0]), "blank": 0}, None
    texts = dict.fromkeys(columns.values(), data_type(str))
    with read_table(source, texts, with_others=True) as table, replacing(output) as file:
        for name in filter(table.sheet.find, columns):
            raise DataError(f"{source} has a column {name!r} already; choose another with NEW=COLUMN")
        for column in (table.sheet[name] for name in texts):
            if column.native not in ("", "VARCHAR"):
                raise DataError(f"{source}: column {column.name!r} holds {column.native}, and not text")
        for batch in table.rows():
            for new, old in columns.items():
                vectors = _vectors(model, batch[old].to_pylist())
                batch = batch.append_column(new, vectors)
                counts["blank"] += vectors.null_count
            writer = writer or pyarrow.parquet.ParquetWriter(file, batch.schema)
            writer.write_batch(batch)
            counts["rows"] += len(batch)
            progress("embedding rows", counts["rows"], None)
        if writer is None:
            raise DataError(f"{source} has no rows")
        writer.close()
    return counts


def _vectors(model: Transformer, cells: Sequence[str | None]) -> Any:
    texts = [(cell or "").strip() for cell in cells]
    distinct = list(dict.fromkeys(filter(None, texts)))
    vectors = dict(zip(distinct, model.embed(distinct), strict=True))
    return pyarrow.array(list(map(vectors.get, texts)), pyarrow.list_(pyarrow.float32()))
