"""The embedding of a table's text columns, with a sentence model in ONNX."""

from collections.abc import Mapping
from pathlib import Path

import pyarrow
import pyarrow.parquet

from rankstream.models.text.transformer import Transformer
from rankstream.offline.data.delimited import plain_name
from rankstream.offline.data.files import DataError, replacing
from rankstream.offline.data.tables import table_batches
from rankstream.offline.materialize.text_model_files import read_text_model
from rankstream.offline.progress import Progress, no_progress


def sentence_model(source: str) -> Transformer:
    """A model from a folder or from the Hugging Face Hub, which uses every core."""
    bundle, file = read_text_model(source)
    return Transformer(bundle, 0, str(file))


def embed_table(
    source: Path, output: Path, columns: Mapping[str, str], model: Transformer, progress: Progress = no_progress
) -> dict[str, int]:
    """Writes Parquet with all of the source's columns. `columns` maps new ones to their text. A blank gives null."""
    counts, writer = {"rows": 0, "size": len(model.embed(["size"])[0]), "blank": 0}, None
    batches = (pyarrow.Table.from_batches([batch]) for batch in table_batches(source, columns.values()))
    with replacing(output) as file:
        for group in batches:
            names = {plain_name(name): name for name in group.column_names}
            texts = {new: names[plain_name(old)] for new, old in columns.items()}
            if taken := texts.keys() & set(group.column_names):
                raise DataError(f"{source} has a column {taken.pop()!r} already; choose another with NEW=COLUMN")
            for new, old in texts.items():
                if not (
                    pyarrow.types.is_string(kind := group[old].type)
                    or pyarrow.types.is_large_string(kind)
                    or pyarrow.types.is_null(kind)
                ):
                    raise DataError(f"{source}: column {old!r} holds {kind}, and not text")
                cells = [(text or "").strip() for text in group[old].to_pylist()]
                vectors = dict(
                    zip(distinct := list(dict.fromkeys(filter(None, cells))), model.embed(distinct), strict=True)
                )
                group = group.append_column(
                    new, pyarrow.array(list(map(vectors.get, cells)), pyarrow.list_(pyarrow.float32()))
                )
                counts["blank"] += cells.count("")
                progress("embedding rows", counts["rows"], None)
            writer = writer or pyarrow.parquet.ParquetWriter(file, group.schema)
            writer.write_table(group)
            counts["rows"] += len(group)
        if writer is None:
            raise DataError(f"{source} has no rows")
        writer.close()
    return counts
