"""A sentence model or a cross-encoder in ONNX, with its tokenizer. None of the model's own code is run."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import numpy as np

from rankstream.features.columns.types import Array
from rankstream.features.errors import RankstreamError
from rankstream.models.backends.onnx import open_session
from rankstream.models.extras import require

_TOKENS_A_RUN = 4_096
_LETTERS_A_TOKEN = 50
"""A text is cut to this many letters for each token that the model reads, before it is split."""
_INPUTS = {"input_ids", "attention_mask", "token_type_ids", "position_ids"}

UNKNOWN_POOLING = "unknown"
POOLINGS: dict[str, Callable[[Array], Array]] = {
    "cls": lambda states: states[:, 0],
    "max": lambda states: states.max(axis=1),
    "lasttoken": lambda states: states[:, -1],
    # These are sums, since the vector is then scaled to length 1.
    "mean": lambda states: states.sum(axis=1),
    "mean_sqrt_len_tokens": lambda states: states.sum(axis=1),
    "weightedmean": lambda states: (states * np.arange(1, states.shape[1] + 1)[:, None]).sum(axis=1),
}


class Bundle(msgspec.Struct, frozen=True):
    """All that a package holds of a text model."""

    source: str
    tokenizer: str
    pooling: str
    max_tokens: int
    lower_case: bool
    later_modules: list[str]
    """The modules after the pooling that change a vector's direction, such as `Dense`."""
    onnx: bytes
    size: int | None = None
    """The number of a vector's first numbers that count, if not all do."""


class Transformer:
    """A loaded model. `threads` is ONNX Runtime's, where 0 is all."""

    def __init__(self, bundle: Bundle, threads: int = 1, file: str | None = None) -> None:
        """A `file` takes the place of the bundle's bytes, for a model whose weights lie beside it."""
        tokenizers, self._source = require("tokenizers", "embed"), bundle.source
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(bundle.tokenizer).compile()
        except ValueError as error:
            raise RankstreamError(f"{bundle.source}: tokenizer.json cannot be used: {error}") from None
        self._truncation, self._longest = tokenizers.Truncation(bundle.max_tokens), bundle.max_tokens * _LETTERS_A_TOKEN
        self._lower_case, self._pooling, self._size = bundle.lower_case, bundle.pooling, bundle.size
        self._session = open_session(file or bundle.onnx, threads)
        self._inputs = [given.name for given in self._session.get_inputs()]
        outputs = [output.name for output in self._session.get_outputs()]
        self._output = "sentence_embedding" if "sentence_embedding" in outputs else outputs[0]
        unknown = set(self._inputs) - _INPUTS
        if unknown:
            raise RankstreamError(f"{bundle.source} takes the input {min(unknown)}, which is not supported")
        if bundle.later_modules and self._output != "sentence_embedding":
            raise RankstreamError(
                f"{bundle.source} has a {bundle.later_modules[0]} module that its ONNX file lacks; export the whole "
                "model, with the output sentence_embedding"
            )

    def embed(self, texts: Sequence[str]) -> list[Array]:
        """The vector that sentence-transformers gives for each text, scaled to length 1."""

        def finish(states: Array) -> Array:
            if states.ndim == 3 and self._pooling == UNKNOWN_POOLING:
                raise RankstreamError(
                    f"{self._source} does not say how its tokens are pooled; add the original model's "
                    "1_Pooling/config.json to its folder"
                )
            vectors = (POOLINGS[self._pooling](states) if states.ndim == 3 else states)[:, : self._size]
            if vectors.shape[1] == 1:
                raise RankstreamError(
                    f"{self._source} gives one number, so it is a cross-encoder and no sentence model"
                )
            return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)  # type: ignore[no-any-return]

        return self._run(list(map(self._prepared, texts)), finish)

    def judge(self, pairs: Sequence[tuple[str, str]]) -> list[float]:
        """A cross-encoder's logit for each query and text."""

        def finish(logits: Array) -> Any:
            if logits.size != len(logits):
                raise RankstreamError(
                    f"{self._source} gives more than one number for a pair, so it is no cross-encoder"
                )
            return logits.ravel().tolist()

        return self._run([tuple(map(self._prepared, pair)) for pair in pairs], finish)

    def _prepared(self, text: str) -> str:
        text = text.strip()[: self._longest].encode(errors="replace").decode()
        return text.lower() if self._lower_case else text

    def _run(self, inputs: Sequence[Any], finish: Callable[[Array], Any]) -> list[Any]:
        """Inputs of one length run together. With no padding, a result hardly depends on the others in its batch."""
        encoded, by_length = (
            self._tokenizer.encode_batch(inputs, padding=None, truncation=self._truncation),
            defaultdict(list),
        )
        for row, encoding in enumerate(encoded):
            by_length[len(encoding)].append(row)
        results: list[Any] = [None] * len(inputs)
        for length, rows in by_length.items():
            for start in range(0, len(rows), step := max(1, _TOKENS_A_RUN // max(1, length))):
                some = rows[start : start + step]
                ids = np.array([encoded[row].ids for row in some], np.int64)
                given = {
                    "input_ids": ids,
                    "attention_mask": np.ones_like(ids),
                    "token_type_ids": np.array([encoded[row].type_ids for row in some], np.int64),
                    "position_ids": np.arange(length) + np.zeros_like(ids),
                }
                (output,) = self._session.run([self._output], {name: given[name] for name in self._inputs})
                for row, result in zip(some, finish(output), strict=True):
                    results[row] = result
        return results
