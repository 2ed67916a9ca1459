"""The encoder, which turns feature values into a model's input. Training and serving both use it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
from msgspec import Struct

from rankstream.features.columns.layouts import Codes, Column, Rows, object_array
from rankstream.features.columns.types import Array, Floats, Index, Scope
from rankstream.features.compiler.blocks import gather
from rankstream.features.compiler.fusion import table_column
from rankstream.features.compiler.plan import Plan
from rankstream.features.graph.feature_types import FeatureSpec
from rankstream.features.kernels import (
    DoubleMatrix,
    Doubles,
    IntegerMatrix,
    Integers,
    Out,
    SingleMatrix,
    kernel,
    subroutine,
)
from rankstream.features.runtime.batch import FeatureBatch, NumberPacker

MISSING_CATEGORY: bytes = b"\\N"
"""The category of a missing value. No value becomes this, since one that starts with a backslash gets another."""


def flag_name(embedding: str) -> str:
    """The extra numerical column that tells a missing embedding from a zero one."""
    return f"{embedding}<missing>"


class ModelInput(Struct, frozen=True, eq=False):
    """A model's input, with a row for each action. Within each kind, the columns are in the features' order."""

    numbers: Array
    """The numerical features and then a missing flag for each embedding, as float32 in Fortran order."""
    categories: Array
    """The categories as bytes, or from a `HashingEncoder` their hashes, with a row for each feature."""
    texts: Array
    """The tokens of each text, escaped and joined by spaces."""
    embeddings: tuple[Array, ...]
    missing: Index | None = None
    """The number of rows that miss each numerical feature, each embedding and each hashed category."""

    def take(self, rows: Index) -> ModelInput:
        """An input of only these rows."""
        return ModelInput(
            self.numbers.T[:, rows].T.copy(order="F"),
            self.categories[rows],
            self.texts[rows],
            tuple(matrix[rows] for matrix in self.embeddings),
        )

    @staticmethod
    def join(parts: Sequence[ModelInput]) -> ModelInput:
        """The rows of all the parts, in one input."""
        return ModelInput(
            np.concatenate([part.numbers.T for part in parts], axis=1).T,
            np.concatenate([part.categories for part in parts]),
            np.concatenate([part.texts for part in parts]),
            tuple(map(np.concatenate, zip(*(part.embeddings for part in parts), strict=True))),
        )


class Encoder:
    """The encoder of one model's features, in the form that model libraries take."""

    def __init__(self, features: Sequence[FeatureSpec]) -> None:
        self.numerical, self.categorical, self.text, self.embedding = (
            [feature.name for feature in features if feature.type == kind]
            for kind in ("numerical", "categorical", "text", "embedding")
        )
        self.number_names = self.numerical + list(map(flag_name, self.embedding))
        self.counted = (*self.numerical, *self.embedding, *self.categorical, *self.text)
        """The features in the order of `count_missing`."""
        self._hashed: Sequence[str] = ()
        self._missing_hash = 0
        self._dtype: Any = np.float32
        self._packer: tuple[Plan, NumberPacker] | None = None

    def encode(self, batch: FeatureBatch) -> ModelInput:
        """The model's input for a batch."""
        numbers, _, missing = self._spread(batch, ())
        rows = {scope: batch.frame.spread(scope, Scope.ACTION) for scope in Scope.__members__.values()}
        return self.library_input(batch, numbers, {name: rows[batch.scope(name)] for name in batch.names}, missing)

    def library_input(
        self, batch: FeatureBatch, numbers: Array, rows: Mapping[str, Index | None], missing: Index | None = None
    ) -> ModelInput:
        """An input with these numbers, and these `rows` of other features. Those that it leaves out are blank."""
        size = len(numbers)

        def taken(name: str) -> Column:
            index = rows[name]
            return batch.column(name) if index is None else batch.column(name).take(index)

        categories, texts = (
            np.full((size, len(self.categorical)), b"", object),
            np.full((size, len(self.text)), "", object),
        )
        for position, name in enumerate(self.categorical):
            column = taken(name) if name in rows else None
            if isinstance(column, Codes):
                categories[:, position] = column.vocabulary.mapped(category_bytes)[column.codes]
        for position, name in enumerate(self.text):
            if name in rows:
                texts[:, position] = object_array([tokens.joined if tokens else "" for tokens in taken(name).objects()])
        embeddings = []
        for name in self.embedding:
            if name in rows:
                column = taken(name)
                absent, vectors = column.missing(), column.vectors()
                embeddings.append(np.where(absent[:, None], 0, vectors) if absent.any() else vectors)
            else:
                embeddings.append(np.zeros((size, batch.plan.spec(name).size or 0), np.float32))
        return ModelInput(numbers, categories, texts, tuple(embeddings), missing)

    def _spread(self, batch: FeatureBatch, hashes: Sequence[Floats]) -> tuple[Array, Index, Index]:
        """The numbers, the hashes and the counts of what is missing, with a row for each action."""
        if self._packer is None or self._packer[0] is not batch.plan:
            scopes = list(map(batch.scope, [*self.embedding, *self._hashed]))
            self._packer = batch.plan, NumberPacker(batch.plan, self.numerical, scopes)
        frame, packer = batch.frame, self._packer[1]
        flags = [batch.column(name).missing() for name in self.embedding]
        numbers, hashed = (
            np.empty((len(self.number_names), frame.size), self._dtype),
            np.empty((len(self._hashed), frame.size), np.intp),
        )
        missing = np.empty(len(packer.places), np.intp)
        spread = _spread_singles if self._dtype is np.float32 else _spread_doubles
        spread(
            packer.pack(frame, [*flags, *hashes]),
            packer.places,
            frame.row_bounds,
            self._missing_hash,
            numbers,
            hashed,
            missing,
        )
        for position in range(len(self.numerical), len(numbers)):
            missing[position] = np.count_nonzero(numbers[position])
        return numbers.T, hashed, missing

    def columns(self, inputs: ModelInput) -> dict[str, tuple[Array, Array]]:
        """Each feature's values, and where it is missing."""
        numbers, flags = inputs.numbers.T[: len(self.numerical)], inputs.numbers.T[len(self.numerical) :] > 0
        return {
            **{name: (values, np.isnan(values)) for name, values in zip(self.numerical, numbers, strict=True)},
            **{
                n: (words, words == MISSING_CATEGORY)
                for n, words in zip(self.categorical, inputs.categories.T, strict=True)
            },
            **{name: (texts, texts == "") for name, texts in zip(self.text, inputs.texts.T, strict=True)},
            **dict(zip(self.embedding, zip(inputs.embeddings, flags, strict=True), strict=True)),
        }

    def count_missing(self, batch: FeatureBatch, inputs: ModelInput) -> list[int]:
        """The number of the batch's actions for which each of the `counted` features is missing."""
        assert inputs.missing is not None
        counts: list[int] = inputs.missing.tolist()
        for name in self.text if self._hashed else (*self.categorical, *self.text):
            missing, index = batch.column(name).missing(), batch.frame.spread(batch.scope(name), Scope.ACTION)
            counts.append(int(np.count_nonzero(missing if index is None else missing[index])))
        return counts


class HashingEncoder(Encoder):
    """An encoder for a compiled model. It gives each category's hash, and leaves texts and embeddings in the batch."""

    def __init__(
        self, features: Sequence[FeatureSpec], hash_of: Callable[[bytes], int], is_double: bool = False
    ) -> None:
        super().__init__(features)
        self._dtype = np.float64 if is_double else np.float32
        self._hashed, self._missing_hash = self.categorical, hash_of(MISSING_CATEGORY)
        self._hashes_of = _hasher(hash_of)
        self._sources: tuple[Plan, list[tuple[int, tuple[str, ...], Index]]] | None = None

    def encode(self, batch: FeatureBatch) -> ModelInput:
        if self._sources is None or self._sources[0] is not batch.plan:
            self._sources = batch.plan, _category_sources(batch.plan, self.categorical)
        hashes, frame = [], batch.frame
        for step_id, names, places in self._sources[1]:
            column = frame.columns[step_id] or frame.column(step_id)
            if isinstance(column, Rows):
                values = np.empty(len(names) * len(column.ids))
                hashes.append(values)
                gather(column.store.mapped(names, self._hashes_of), places, column.ids, values)
            else:
                assert isinstance(column, Codes)
                hashes.append(column.vocabulary.mapped(self._hashes_of).take(column.codes))
        numbers, hashed, missing = self._spread(batch, hashes)
        return ModelInput(numbers, hashed, hashed, (), missing)


def _category_sources(plan: Plan, features: Sequence[str]) -> list[tuple[int, tuple[str, ...], Index]]:
    """The step of each feature. Neighbours that are columns of one lookup share that step, with their names."""
    sources = list[tuple[int, tuple[str, ...]]]()
    for step_id in map(plan.outputs.__getitem__, features):
        found = table_column(plan.steps, step_id)
        step_id, names = (found[0], found[1:]) if found else (step_id, ())
        earlier = sources.pop()[1] if names and sources and sources[-1][0] == step_id else ()
        sources.append((step_id, (*earlier, *names)))
    return [(step_id, names, np.arange(len(names))) for step_id, names in sources]


@cache
def _hasher(hash_of: Callable[[bytes], int]) -> Callable[[Sequence[Any]], Array]:
    """One function for all the models of a library, since a vocabulary keeps each one's results."""
    return lambda words: np.array(
        [np.nan if word == MISSING_CATEGORY else hash_of(word) for word in category_bytes(words)], np.float64
    )


@kernel
def _spread_singles(
    values: Doubles, places: IntegerMatrix, row_bounds: Integers, missing_hash: int,
    numbers: Out[SingleMatrix], hashes: Out[IntegerMatrix], missing: Out[Integers],
) -> None:  # fmt: skip
    _spread(values, places, row_bounds, missing_hash, numbers, hashes, missing)


@kernel
def _spread_doubles(
    values: Doubles, places: IntegerMatrix, row_bounds: Integers, missing_hash: int,
    numbers: Out[DoubleMatrix], hashes: Out[IntegerMatrix], missing: Out[Integers],
) -> None:  # fmt: skip
    _spread(values, places, row_bounds, missing_hash, numbers, hashes, missing)


@subroutine
def _spread(
    values: Floats, places: Index, row_bounds: Index, missing_hash: int, numbers: Array, hashes: Index, missing: Index
) -> None:
    """`values` and `places` are a `NumberPacker`'s. Its first columns go to `numbers`, and the others to `hashes`."""
    size, requests = row_bounds[-1], len(row_bounds) - 1
    for column in range(len(places)):
        start, scope = places[column, 0] * size + places[column, 1] * requests + places[column, 2], places[column, 3]
        missing[column] = 0
        for request in range(1 if scope > 1 else requests):
            first, last = (0, size) if scope > 1 else (row_bounds[request], row_bounds[request + 1])
            source, absent = values[start + (request if scope == 1 else 0) :], 0
            if column < len(numbers):
                target = numbers[column, first:last]
                for row in range(len(target)):
                    value = source[row] if scope > 1 else source[0]
                    is_finite = abs(np.float32(value)) < np.inf
                    target[row] = value if is_finite else np.nan
                    absent += not is_finite
            else:
                hashed = hashes[column - len(numbers), first:last]
                for row in range(len(hashed)):
                    given = source[row] if scope > 1 else source[0]
                    hashed[row] = missing_hash if np.isnan(given) else np.int64(given)
                    absent += np.isnan(given)
            missing[column] += absent


def category_bytes(words: Sequence[str | None]) -> Array:
    """Categories as a model gets them."""
    return object_array(
        [MISSING_CATEGORY if word is None else (b"\\" * word.startswith("\\")) + word.encode() for word in words]
    )
