"""The encoder, which turns feature values into a model's input. Training and serving both use it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Protocol

import numpy as np

from rankstream.features.columns.layouts import Block, Codes, object_array
from rankstream.features.columns.types import Array, Index, Scope
from rankstream.features.compiler.plan import Plan
from rankstream.features.graph.feature_types import FeatureSpec
from rankstream.features.runtime.batch import FeatureBatch, Layout

MISSING_CATEGORY = b"\\N"
"""The category of a missing value. No value becomes this, since one that starts with a backslash gets another."""


def flag_name(embedding: str) -> str:
    """The extra numerical column that tells a missing embedding from a zero one."""
    return f"{embedding}<missing>"


@dataclass(frozen=True)
class ModelInput:
    """A model's input, with a row for each action. Within each kind, the columns are in the features' order."""

    numbers: Array
    """The numerical features and then a missing flag for each embedding, as float32 in Fortran order."""
    categories: Array
    """The categories, as bytes."""
    texts: Array
    """The tokens of each text, escaped and joined by spaces."""
    embeddings: tuple[Array, ...]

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


class Expansion(Protocol):
    """Turns categories into columns of numbers, for a model that would rather have those."""

    width: int

    def __call__(self, categories: Array) -> Array: ...


class Encoder:
    """The encoder of one model's features."""

    def __init__(self, features: Sequence[FeatureSpec], expansions: Sequence[Expansion] = ()) -> None:
        self.numerical, self.categorical, self.text, self.embedding = (
            [feature.name for feature in features if feature.type == kind]
            for kind in ("numerical", "categorical", "text", "embedding")
        )
        self.number_names = self.numerical + list(map(flag_name, self.embedding))
        self._expansions = [lambda words, expand=expand: expand(_categories(words)) for expand in expansions]
        self._bounds = list(accumulate((expand.width for expand in expansions), initial=len(self.number_names)))
        self._plan: Plan | None = None
        self._copies: list[tuple[int, Scope, Any, Any]] = []

    def encode(self, batch: FeatureBatch) -> ModelInput:
        """The model's input for a batch."""
        frame, size = batch.frame, len(batch.frame.owner)

        def by_action(name: str, values: Array) -> Array:
            index = frame.spread(batch.scope(name), Scope.ACTION)
            return values if index is None else values[index]

        numbers = np.empty((self._bounds[-1], size), np.float32)
        self._copy_numerical(batch, numbers)

        categories = np.empty((size, 0 if self._expansions else len(self.categorical)), object)
        for position, name in enumerate(self.categorical):
            column = batch.column(name)
            assert isinstance(column, Codes)
            codes = column.codes if len(column.codes) == 1 else by_action(name, column.codes)
            if self._expansions:
                expanded = column.vocabulary.mapped(self._expansions[position])
                numbers[self._bounds[position] : self._bounds[position + 1]] = expanded.take(codes, axis=0).T
            else:
                categories[:, position] = column.vocabulary.mapped(_categories)[codes]

        texts = np.empty((size, len(self.text)), object)
        for position, name in enumerate(self.text):
            joined = [tokens.joined if tokens else "" for tokens in batch.column(name).objects()]
            texts[:, position] = by_action(name, object_array(joined))

        embeddings = []
        for position, name in enumerate(self.embedding, len(self.numerical)):
            missing, vectors = batch.column(name).missing(), batch.column(name).vectors()
            numbers[position] = by_action(name, missing)
            embeddings.append(by_action(name, np.where(missing[:, None], 0, vectors) if missing.any() else vectors))
        return ModelInput(numbers.T, categories, texts, tuple(embeddings))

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

    def count_missing(self, batch: FeatureBatch, inputs: ModelInput) -> dict[str, int]:
        """The number of the batch's actions for which each feature is missing."""
        absent = np.isnan(inputs.numbers.T[: len(self.numerical)]).view(np.uint8)
        counts = dict(zip(self.numerical, np.add.reduce(absent, 1, np.uint32).tolist(), strict=True))
        for name in (*self.categorical, *self.text, *self.embedding):
            column = batch.column(name)
            if isinstance(column, Codes) and np.count_nonzero(column.codes) == len(column.codes):
                counts[name] = 0
            else:
                missing, index = column.missing(), batch.frame.spread(batch.scope(name), Scope.ACTION)
                counts[name] = int(np.count_nonzero(missing if index is None else missing[index]))
        return counts

    def _copy_numerical(self, batch: FeatureBatch, numbers: Array) -> None:
        if batch.plan is not self._plan:
            self._plan, self._copies = batch.plan, _copies(batch.layout, self.numerical)
        frame = batch.frame
        with np.errstate(over="ignore"):
            for step_id, scope, rows, positions in self._copies:
                column = frame.column(step_id)
                values = column.matrix[rows] if isinstance(column, Block) else column.floats()
                # A single row spreads by itself.
                index = None if frame.sizes[scope] == 1 else frame.spread(scope, Scope.ACTION)
                numbers[positions] = values if index is None else values.take(index, axis=-1)
        numerical = numbers[: len(self.numerical)]
        if np.count_nonzero(infinite := np.isinf(numerical)):
            numerical[infinite] = np.nan


def _copies(layout: Layout, names: Sequence[str]) -> list[tuple[int, Scope, Any, Any]]:
    """For each column or block: its slot, its scope, which of its rows are features, and where they go."""
    steps, positions = layout.plan.steps, {name: position for position, name in enumerate(names)}
    copies: list[tuple[int, Scope, Any, Any]] = [
        (step_id, steps[step_id].scope, None, positions[name])
        for name, step_id in layout.single.items()
        if name in positions
    ]
    for step_id, rows in layout.blocks.items():
        if copied := [name for name in rows if name in positions]:
            source, target = (_as_slice([at[name] for name in copied]) for at in (rows, positions))
            copies.append((step_id, steps[step_id].scope, source, target))
    return copies


def _as_slice(indexes: Sequence[int]) -> slice | Index:
    """A slice copies nothing."""
    run = range(indexes[0], indexes[-1] + 1)
    return slice(run.start, run.stop) if list(indexes) == list(run) else np.array(indexes)


def _categories(words: Sequence[str | None]) -> Array:
    return object_array(
        [MISSING_CATEGORY if word is None else (b"\\" * word.startswith("\\")) + word.encode() for word in words]
    )
