"""What LightGBM and XGBoost have in common: a model over one matrix, in which a category is a code."""

import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from rankstream.features.columns.types import Array, Floats
from rankstream.features.errors import RankstreamError
from rankstream.features.graph.feature_types import FeatureSpec
from rankstream.features.runtime.batch import FeatureBatch
from rankstream.features.runtime.encoder import Encoder, HashingEncoder, ModelInput
from rankstream.models.backends.backend import (
    Described,
    Fitted,
    Labelled,
    Learner,
    NewModel,
    Predictor,
    named_classes,
)
from rankstream.models.backends.info import Meaning, ModelInfo, model_member
from rankstream.models.backends.matrix_columns import MatrixColumns, category_hash, refuse_text
from rankstream.models.backends.spellings import find_spellings
from rankstream.models.errors import PackageError
from rankstream.models.trees.binary_trees import BinaryTrees

_MOST_CATEGORIES = 10_000
_UNSAFE = re.compile(r'[\s,:"\[\]{}<]')


class Compiled(NamedTuple):
    """A model that the compiled walk covers."""

    trees: BinaryTrees
    link: Callable[[Floats], Floats]
    """The function from the trees' sums to the prediction. Both have a row for each class, or else one."""

    def predict(self, matrix: Array) -> Floats:
        """The library's prediction for a matrix with a row for each column."""
        predictions = self.link(self.trees.sums(matrix))
        return predictions[0] if len(predictions) == 1 else predictions.T


def softmax(sums: Floats) -> Floats:
    """The link of a model of several classes."""
    powers: Floats = np.exp(sums - sums.max(axis=0))
    powers /= powers.sum(axis=0)
    return powers


class MatrixModel(NamedTuple):
    """A library's model, once it is loaded. Each function takes a matrix with a row for each action."""

    names: Sequence[str] | None
    """The names of its columns, where the file has real ones."""
    width: int
    categories: Mapping[int, Sequence[Any]]
    """The categories of each column that has named ones, in the order of their codes."""
    meaning: Meaning
    classes: int
    trees: int
    predict: Callable[[Array], Array]
    contributions: Callable[[Array], Array]
    """A function that gives each column's SHAP values, and the base value in one more column."""
    importance: Callable[[], Floats]
    compile: Callable[[], Compiled | None]
    """A function that compiles it, if the walk covers it."""


class MatrixBackend(Learner):
    """The base of the backends whose models take one matrix. An embedding takes a column for each of its numbers."""

    library: str
    is_double: bool
    """Whether the library compares numbers in double precision."""

    @abstractmethod
    def open(self, content: bytes) -> MatrixModel:
        """The model in a file. It raises `PackageError`."""

    def describe(self, model: NewModel) -> Described:
        opened, path = self.open(model.content), model.file.path
        spelt = {column_name(name): name for name in model.known_features}
        own = opened.names and [spelt.get(name, name) for name in opened.names]
        declared = model.declared_features if set(model.declared_features or ["*"]) <= set(spelt.values()) else None
        names = model.file.features or own or declared
        if not names:
            raise PackageError(
                f"{path} does not name its columns; list them in order with `features=`, from "
                + ", ".join(model.known_features)
            )
        if own and set(own) == set(names) and list(names) != own:
            raise PackageError(f"{path} has its columns in the order {', '.join(own)}; leave `features=` out")
        features = model.specs(names)
        info, members = self._described(model.name, model.content, opened, features, model.file.classes)
        columns = self._columns(opened, features)
        spellings = find_spellings(columns.known_categories(), columns.categories)
        return replace(info, spellings=spellings), members

    def describe_fitted(
        self, name: str, content: bytes, features: Sequence[FeatureSpec], classes: Sequence[str] | None
    ) -> Described:
        return self._described(name, content, self.open(content), features, classes)

    def inspect(self, content: bytes, features: Sequence[FeatureSpec]) -> Fitted:
        model = self.open(content)
        columns, gains = self._columns(model, features), model.importance()
        shares = {name: float(gain) for name, gain in columns.by_feature(100 * gains / (gains.sum() or 1)).items()}
        return Fitted(shares, None if model.classes else lambda inputs: model.predict(columns.of_inputs(inputs).T))

    def load(
        self, name: str, info: ModelInfo, read: Callable[[str], bytes], declared: Any, compiled: bool
    ) -> Predictor:
        model = self.open(read(model_member(name, self.kind)))
        columns, encoder = self._columns(model, info.features, info.spellings), Encoder(info.features)

        def matrix(batch: FeatureBatch, inputs: ModelInput) -> Array:
            return columns.of_batch(batch, inputs, self.is_double)

        def contributions(batch: FeatureBatch) -> tuple[float, Mapping[str, Floats]]:
            values = model.contributions(matrix(batch, encoder.encode(batch)).T).astype(np.float64)
            return float(values[0, -1]), columns.by_feature(values.T)

        walk = model.compile() if compiled else None
        if walk:
            return Predictor(
                HashingEncoder(info.features, category_hash, self.is_double),
                lambda batch, inputs: walk.predict(columns.of_hashed(batch, inputs)),
                contributions,
                known_categories=columns.known_categories,
            )
        return Predictor(
            encoder,
            lambda batch, inputs: model.predict(matrix(batch, inputs).T),
            contributions,
            known_categories=columns.known_categories,
        )

    def _columns(
        self, model: MatrixModel, features: Sequence[FeatureSpec], spellings: Mapping[str, Mapping[str, str]] = {}
    ) -> MatrixColumns:
        return MatrixColumns(self.library, model.width, model.categories, features, spellings)

    def _described(
        self,
        name: str,
        content: bytes,
        model: MatrixModel,
        features: Sequence[FeatureSpec],
        names: Sequence[str] | None,
    ) -> Described:
        self._columns(model, features)
        classes = named_classes(name, list(map(str, range(model.classes))), names)
        info = ModelInfo(tuple(features), model.meaning, model.trees, self.kind, classes)
        return info, {model_member(name, self.kind): content}


def column_name(feature: str) -> str:
    """A feature's name in a form that both libraries take."""
    return _UNSAFE.sub("_", feature)


def training_frames(library: str, features: Sequence[FeatureSpec], *parts: Labelled) -> list[Any]:
    """A DataFrame for each part, so that the library's file gets the names of the columns and of the categories.

    The categories are the first part's commonest, and any other counts as missing.
    """
    import pandas

    refuse_text(library, features)
    encoder, frames, categories = Encoder(features), [], {}
    for part in parts:
        values, columns = encoder.columns(part.inputs), {}
        for feature in features:
            name, (cells, missing) = column_name(feature.name), values[feature.name]
            if feature.type == "categorical":
                if name not in categories:
                    counts = Counter(cells[~missing].tolist()).most_common(_MOST_CATEGORIES)
                    categories[name] = sorted(word for word, _ in counts) or [b""]
                codes = pandas.Index(categories[name], object).get_indexer(cells)
                words = [word.removeprefix(b"\\").decode() for word in categories[name]]
                columns[name] = pandas.Categorical.from_codes(codes, pandas.Index(words, object))
            elif feature.size:
                columns |= {f"{name}.{at}": np.where(missing, np.nan, row) for at, row in enumerate(cells.T)}
            else:
                columns[name] = cells
        frames.append(pandas.DataFrame(columns, copy=False))
    if len(frames[0].columns) < sum(feature.size or 1 for feature in features):
        raise RankstreamError(f"two features have names that {library} cannot tell apart; rename one")
    return frames


def group_starts(groups: Array) -> Array:
    """The first row of each request."""
    return np.flatnonzero(np.diff(groups, prepend=-1))
