"""The columns of the one matrix that LightGBM and XGBoost take, in which a category is a code."""

import hashlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from rankstream.features.columns.types import Array, Floats, Index
from rankstream.features.columns.values import as_text
from rankstream.features.graph.feature_types import FeatureSpec
from rankstream.features.kernels import DoubleMatrix, Doubles, IntegerMatrix, Integers, Out, kernel
from rankstream.features.runtime.batch import FeatureBatch
from rankstream.features.runtime.encoder import MISSING_CATEGORY, Encoder, ModelInput, category_bytes
from rankstream.models.backends.spellings import KnownCategories
from rankstream.models.errors import PackageError


def refuse_text(library: str, features: Sequence[FeatureSpec]) -> None:
    """Raise `PackageError` for a text feature."""
    for feature in (feature for feature in features if feature.type == "text"):
        raise PackageError(f"{library} takes no text, so switch the feature {feature.name!r} off, or use CatBoost")


class MatrixColumns:
    """The place of each feature in one model's matrix, which has a row for each column here."""

    def __init__(
        self,
        library: str,
        width: int,
        categories: Mapping[int, Sequence[Any]],
        features: Sequence[FeatureSpec],
        spellings: Mapping[str, Mapping[str, str]] = {},
    ) -> None:
        refuse_text(library, features)
        sizes = [feature.size or 1 for feature in features]
        if sum(sizes) != width:
            raise PackageError(f"the model takes {width} columns, but its features have {sum(sizes)}")
        self._features, self._width, self._encoder = features, width, Encoder(features)
        self._starts = dict(zip((feature.name for feature in features), accumulate(sizes, initial=0), strict=False))
        self._codes: dict[str, dict[bytes, float]] = {}
        for feature in features:
            known = categories.get(self._starts[feature.name])
            if known is None and feature.type == "categorical":
                raise PackageError(
                    f"the model knows {feature.name!r} only as a number; declare that as a numerical feature"
                )
            if known is not None and feature.type != "categorical":
                raise PackageError(
                    f"feature {feature.name!r} is categorical in the model, but {feature.type} in the code"
                )
            if known is not None:
                words = category_bytes(list(map(as_text, known))).tolist()
                self._codes[feature.name] = {word: code for code, word in enumerate(words) if word != MISSING_CATEGORY}
        for name, of_feature in spellings.items():
            self._codes[name] |= {
                ours.encode(): self._codes[name][theirs.encode()] for ours, theirs in of_feature.items()
            }
        self._numerical = np.array([self._starts[name] for name in self._encoder.numerical], np.intp)

    @property
    def categories(self) -> dict[str, set[str]]:
        """The categories of each categorical feature."""
        return {name: set(map(bytes.decode, codes)) for name, codes in self._codes.items()}

    def known_categories(self) -> KnownCategories:
        """The same, as tests."""
        return {name: words.__contains__ for name, words in self.categories.items()}

    def of_inputs(self, inputs: ModelInput) -> Array:
        """The matrix of what an `Encoder` has given."""
        matrix, encoder = np.empty((self._width, len(inputs.numbers))), self._encoder
        matrix[self._numerical] = inputs.numbers.T[: len(self._numerical)]
        for name, words in zip(encoder.categorical, inputs.categories.T.tolist(), strict=True):
            code_of = self._codes[name].get
            matrix[self._starts[name]] = [code_of(word, np.nan) for word in words]
        flags = inputs.numbers.T[len(self._numerical) :]
        for name, vectors, missing in zip(encoder.embedding, inputs.embeddings, flags, strict=True):
            matrix[self._starts[name] :][: vectors.shape[1]] = np.where(missing > 0, np.nan, vectors.T)
        return matrix

    def of_batch(self, batch: FeatureBatch, inputs: ModelInput, is_double: bool) -> Array:
        """The same, with `is_double` in the full precision that a model from elsewhere may have learnt from."""
        matrix = self.of_inputs(inputs)
        if is_double and len(self._numerical):
            exact = np.array([batch.by_action(name).floats() for name in self._encoder.numerical])
            matrix[self._numerical] = np.where(np.isnan(matrix[self._numerical]), np.nan, exact)
        return matrix

    def of_hashed(self, batch: FeatureBatch, inputs: ModelInput) -> Array:
        """The same matrix, of what a `HashingEncoder` with `category_hash` has given."""
        matrix = np.empty((self._width, len(inputs.numbers)))
        matrix[self._numerical] = inputs.numbers.T[: len(self._numerical)]
        _write_codes(inputs.categories, *self._codes_by_hash, matrix)
        for name in self._encoder.embedding:
            column = batch.by_action(name)
            vectors = column.vectors()
            matrix[self._starts[name] :][: vectors.shape[1]] = np.where(column.missing(), np.nan, vectors.T)
        return matrix

    @cached_property
    def _codes_by_hash(self) -> tuple[Index, Index, Floats]:
        """The arrays that `_write_codes` reads."""
        columns, slots = [], list[tuple[int, float]]()
        for name in self._encoder.categorical:
            table = [(0, np.nan)] * (2 << len(self._codes[name]).bit_length())
            for word, code in self._codes[name].items():
                slot = category_hash(word) % len(table)
                while table[slot][0]:
                    slot = (slot + 1) % len(table)
                table[slot] = category_hash(word), code
            columns.append((self._starts[name], len(slots), len(table)))
            slots += table
        hashes, codes = np.array([slot[0] for slot in slots], np.int64), np.array([slot[1] for slot in slots], float)
        return np.array(columns, np.int64).reshape(-1, 3), hashes, codes

    def by_feature(self, values: Array) -> dict[str, Any]:
        """The sum of the rows of each feature's columns."""
        return {f.name: values[self._starts[f.name] :][: f.size or 1].sum(axis=0) for f in self._features}


def category_hash(word: bytes) -> int:
    """A positive hash that a float holds exactly."""
    return 1 + (int.from_bytes(hashlib.blake2b(word, digest_size=8).digest()) >> 12)


@kernel
def _write_codes(
    given: IntegerMatrix, columns: IntegerMatrix, hashes: Integers, codes: Doubles, matrix: Out[DoubleMatrix]
) -> None:
    """A row of `columns` has a feature's row in the matrix, and the start and the size of its hash table."""
    for feature in range(len(columns)):
        target, start, mask = columns[feature, 0], columns[feature, 1], columns[feature, 2] - 1
        for row in range(given.shape[1]):
            slot = given[feature, row] & mask
            while hashes[start + slot] and hashes[start + slot] != given[feature, row]:
                slot = (slot + 1) & mask
            matrix[target, row] = codes[start + slot]
