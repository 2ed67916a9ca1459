"""Turns feature values into a model's input. Training and serving both use it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rankstream.features.columns import Codes, object_array
from rankstream.features.datatypes import Array, Index, Scope
from rankstream.features.evaluator import Batch
from rankstream.features.kinds import FeatureSpec

MISSING_CATEGORY = b"\\N"
"""No value becomes this: one that starts with a backslash gets a second one."""

_SEPARATORS = re.compile(r"[\s\\\x00]")


def flag_name(embedding: str) -> str:
    """The extra numerical column that tells a missing embedding from a zero one."""
    return f"{embedding}<missing>"


@dataclass(frozen=True)
class ModelInput:
    """A row for each action. Within each kind, the columns are in the order of the features."""

    numbers: Array
    """float32 in Fortran order: the numerical features, then a missing flag for each embedding."""
    categories: Array
    """Bytes."""
    texts: Array
    """Tokens, escaped and joined by spaces."""
    embeddings: tuple[Array, ...]

    def take(self, rows: Index) -> ModelInput:
        return ModelInput(
            self.numbers.T[:, rows].T.copy(order="F"),
            self.categories[rows],
            self.texts[rows],
            tuple(matrix[rows] for matrix in self.embeddings),
        )

    @staticmethod
    def join(parts: Sequence[ModelInput]) -> ModelInput:
        return ModelInput(
            np.concatenate([part.numbers.T for part in parts], axis=1).T,
            np.concatenate([part.categories for part in parts]),
            np.concatenate([part.texts for part in parts]),
            tuple(map(np.concatenate, zip(*(part.embeddings for part in parts), strict=True))),
        )


class Encoder:
    def __init__(self, features: Sequence[FeatureSpec]) -> None:
        self.numerical, self.categorical, self.text, self.embedding = (
            [feature.name for feature in features if feature.type == kind]
            for kind in ("numerical", "categorical", "text", "embedding")
        )
        self.number_names = self.numerical + list(map(flag_name, self.embedding))

    def encode(self, batch: Batch) -> ModelInput:
        size = len(batch.frame.owner)

        def by_action(name: str, values: Array) -> Array:
            index = batch.frame.spread(batch.scope(name), Scope.ACTION)
            return values if index is None else values[index]

        numbers = np.empty((len(self.number_names), size), np.float32)
        with np.errstate(over="ignore"):
            for position, name in enumerate(self.numerical):
                numbers[position] = by_action(name, batch.columns[name].floats())

        categories = np.empty((size, len(self.categorical)), object)
        for position, name in enumerate(self.categorical):
            column = batch.columns[name]
            assert isinstance(column, Codes)
            categories[:, position] = column.vocabulary.mapped(_categories)[by_action(name, column.codes)]

        texts = np.empty((size, len(self.text)), object)
        for position, name in enumerate(self.text):
            texts[:, position] = by_action(name, object_array(list(map(_text, batch.columns[name].objects()))))

        embeddings = []
        for position, name in enumerate(self.embedding, len(self.numerical)):
            missing = batch.columns[name].missing()
            numbers[position] = by_action(name, missing)
            embeddings.append(by_action(name, np.where(missing[:, None], 0, batch.columns[name].vectors())))

        numbers[np.isinf(numbers)] = np.nan
        return ModelInput(numbers.T, categories, texts, tuple(embeddings))


def _categories(words: Sequence[str | None]) -> Array:
    return object_array(
        [MISSING_CATEGORY if word is None else (b"\\" * word.startswith("\\")) + word.encode() for word in words]
    )


def _text(tokens: Sequence[str] | None) -> str:
    if not tokens:
        return ""
    if all(tokens) and not _SEPARATORS.search("".join(tokens)):
        return " ".join(tokens)
    return " ".join(_SEPARATORS.sub(lambda found: f"\\{ord(found[0]):x};", t) or "\\;" for t in tokens)
