"""The embedding of a table's text columns, with a sentence model in ONNX."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet

from rankstream.features.columns.types import Array
from rankstream.features.errors import RankstreamError
from rankstream.models.backends.onnx import open_session
from rankstream.models.extras import require
from rankstream.offline.data.delimited import plain_name
from rankstream.offline.data.files import DataError, replacing
from rankstream.offline.data.tables import table_batches
from rankstream.offline.progress import Progress, no_progress
from rankstream.offline.training.sentence_settings import FILES, POOLINGS, read_json, read_settings

_MODELS = ("onnx/model.onnx", "model.onnx")
_TOKENS_A_RUN = 4_096


class SentenceModel:
    """A sentence model from a folder, or by its name on the Hugging Face Hub. None of the model's own code is run.

    A vector is the one that sentence-transformers gives, scaled to length 1.
    """

    def __init__(self, source: str) -> None:
        folder = Path(source) if Path(source).is_dir() else _downloaded(source)
        file = next((folder / name for name in _MODELS if (folder / name).is_file()), None)
        if not (file and (folder / "tokenizer.json").is_file()):
            raise RankstreamError(f"{source} needs tokenizer.json, and {' or '.join(_MODELS)}")
        # An export to ONNX on the Hub often lacks the settings of the model that it names as its source.
        origin = read_json(folder / "config.json").get("_name_or_path", "")
        is_export = not (Path(source).is_dir() or (folder / "modules.json").is_file()) and origin.startswith(
            "sentence-transformers/"
        )
        self._settings = settings = read_settings(_downloaded(origin, FILES) if is_export else folder)
        tokenizers = require("tokenizers", "embed")
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(folder / "tokenizer.json").compile()
        except ValueError as error:
            raise RankstreamError(f"{source}: tokenizer.json cannot be used: {error}") from None
        self._truncation = tokenizers.Truncation(settings.max_tokens)
        self._session = open_session(str(file), threads=0)
        self._inputs = [given.name for given in self._session.get_inputs()]
        outputs = {output.name: output for output in self._session.get_outputs()}
        self._output = "sentence_embedding" if "sentence_embedding" in outputs else next(iter(outputs))
        if unknown := set(self._inputs) - {"input_ids", "attention_mask", "token_type_ids", "position_ids"}:
            raise RankstreamError(f"{source} takes the input {min(unknown)}, which is not supported")
        if settings.later_modules and self._output != "sentence_embedding":
            raise RankstreamError(
                f"{source} has a {settings.later_modules[0]} module that its ONNX file lacks; export the whole model, "
                "with the output sentence_embedding"
            )
        self.size = len(self.embed(["size"])[0])

    def embed(self, texts: Sequence[str]) -> list[Array]:
        """The vector of each text. Texts of a similar length run together, so that little goes to padding."""
        texts = [text.lower() for text in texts] if self._settings.lower_case else texts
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
        given["position_ids"] = np.arange(mask.shape[1]) * mask
        (states,) = self._session.run([self._output], {name: given[name] for name in self._inputs})
        if states.ndim == 3:
            states = POOLINGS[self._settings.pooling](states, mask)
        return states / np.linalg.norm(states, axis=1, keepdims=True)  # type: ignore[no-any-return]


def _downloaded(name: str, patterns: Sequence[str] = (*_MODELS, *FILES, "tokenizer.json")) -> Path:
    hub = require("huggingface_hub", "embed")
    require("huggingface_hub.utils", "embed").disable_progress_bars()
    try:
        return Path(hub.snapshot_download(name, allow_patterns=list(patterns)))
    except Exception as error:  # Its errors have no common base.
        raise RankstreamError(
            f"{name} is no folder, and cannot be downloaded: {str(error).partition(chr(10))[0]}"
        ) from None


def embed_table(
    source: Path, output: Path, columns: Mapping[str, str], model: SentenceModel, progress: Progress = no_progress
) -> dict[str, int]:
    """Writes Parquet with all of the source's columns. `columns` maps new ones to their text. A blank gives null."""
    counts, writer = {"rows": 0, "size": model.size, "blank": 0}, None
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
