"""Turns a table's text columns into embedding columns, with a sentence model in ONNX."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet

from rankstream.features.datatypes import Array
from rankstream.features.errors import RankstreamError
from rankstream.models.extras import require
from rankstream.models.scorers.onnx import open_session
from rankstream.offline.data.files import DataError, replacing
from rankstream.offline.data.tables import ParquetColumns
from rankstream.offline.importers.sheets import Sheet
from rankstream.offline.importers.typed_rows import table_rows
from rankstream.offline.progress import Progress, no_progress

_MODELS = ("onnx/model.onnx", "model.onnx")
_SETTINGS = ("sentence_bert_config.json", "1_Pooling/config.json", "tokenizer_config.json")
_MOST_TOKENS, _TOKENS_A_RUN, _ROWS_A_GROUP = 512, 4_096, 2_000


class SentenceModel:
    """`source` is a folder, or a model's name on the Hugging Face Hub. None of the model's own code is run.

    A vector is the mean of a text's tokens, or its first where the model's settings say so, scaled to length 1.
    """

    def __init__(self, source: str) -> None:
        folder = Path(source) if Path(source).is_dir() else _downloaded(source)
        file = next((folder / name for name in _MODELS if (folder / name).is_file()), None)
        if not (file and (folder / "tokenizer.json").is_file()):
            raise RankstreamError(f"{source} needs tokenizer.json, and {' or '.join(_MODELS)}")
        settings = {
            k: v
            for name in _SETTINGS
            if (folder / name).is_file()
            for k, v in json.loads((folder / name).read_bytes()).items()
        }
        self._first_token = bool(settings.get("pooling_mode_cls_token"))
        tokenizers = require("tokenizers", "embed")
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(folder / "tokenizer.json").compile()
        except ValueError as error:
            raise RankstreamError(f"{source}: tokenizer.json cannot be used: {error}") from None
        longest = settings.get("max_seq_length") or min(_MOST_TOKENS, settings.get("model_max_length", _MOST_TOKENS))
        self._truncation = tokenizers.Truncation(longest)
        self._session = open_session(str(file), threads=0)
        self.size = len(self.embed(["size"])[0])

    def embed(self, texts: Sequence[str]) -> list[Array]:
        """Texts of a similar length run together, so that little goes to padding."""
        encoded = self._tokenizer.encode_batch(list(texts), padding=None, truncation=self._truncation)
        order = sorted(range(len(texts)), key=lambda row: -len(encoded[row]))
        vectors: dict[int, Array] = {}
        while len(vectors) < len(order):
            rows = order[len(vectors) : len(vectors) + max(1, _TOKENS_A_RUN // len(encoded[order[len(vectors)]]))]
            vectors |= zip(rows, self._run([encoded[row].ids for row in rows]), strict=True)
        return [vectors[row] for row in range(len(texts))]

    def _run(self, tokens: Sequence[Sequence[int]]) -> Array:
        mask = np.arange(len(tokens[0])) < np.array(list(map(len, tokens)))[:, None]
        ids = np.zeros(mask.shape, np.int64)
        ids[mask] = np.concatenate(tokens)
        given = {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": np.zeros_like(ids)}
        states = self._session.run(None, {one.name: given[one.name] for one in self._session.get_inputs()})[0]
        if states.ndim == 3:
            states = states[:, 0] if self._first_token else (states * mask[..., None]).sum(axis=1)
        return states / np.linalg.norm(states, axis=1, keepdims=True)  # type: ignore[no-any-return]


def _downloaded(name: str) -> Path:
    hub = require("huggingface_hub", "embed")
    require("huggingface_hub.utils", "embed").disable_progress_bars()
    try:
        return Path(hub.snapshot_download(name, allow_patterns=[*_MODELS, *_SETTINGS, "tokenizer.json"]))
    except Exception as error:  # Its errors have no common base.
        raise RankstreamError(
            f"{name} is no folder, and cannot be downloaded: {str(error).partition(chr(10))[0]}"
        ) from None


def embed_table(
    source: Path, output: Path, columns: Mapping[str, str], model: SentenceModel, progress: Progress = no_progress
) -> dict[str, int]:
    """Writes Parquet with all of the source's columns. `columns` maps new ones to their text. A blank gives null."""
    sheet = Sheet(source, columns.values())
    texts = {new: sheet.header[sheet.position(old)] for new, old in columns.items()}
    if taken := texts.keys() & set(sheet.header):
        raise DataError(f"{source} has a column {taken.pop()!r} already; choose another with NEW=COLUMN")
    counts, writer = {"rows": 0, "size": model.size, "blank": 0}, None
    with replacing(output) as file:
        for group in _groups(sheet, texts):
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


def _groups(sheet: Sheet, texts: Mapping[str, str]) -> Any:
    whole: Iterable[Any]
    if sheet.is_parquet:
        whole = (pyarrow.table(own, sheet.header) for own in ParquetColumns(sheet.path).read(sheet.header))
    else:
        whole = [pyarrow.Table.from_pylist(list(table_rows(sheet.path, texts.values())[1]))]
    return (table.slice(start, _ROWS_A_GROUP) for table in whole for start in range(0, len(table), _ROWS_A_GROUP))
