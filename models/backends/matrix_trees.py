"""What LightGBM and XGBoost have in common: a model over one matrix, in which a category is a code."""

import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from rankstream.features.columns.types import Array, Floats
from rankstream.features.columns.values import as_text
from rankstream.features.errors import RankstreamError
from rankstream.features.graph.feature_types import FeatureSpec
from rankstream.features.runtime.batch import FeatureBatch
from rankstream.features.runtime.encoder import MISSING_CATEGORY, Encoder, ModelInput, category_bytes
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
from rankstream.models.backends.spellings import KnownCategories, find_spellings
from rankstream.models.errors import PackageError
from rankstream.models.trees.binary_trees import BinaryTrees, Tree

_MOST_CATEGORIES = 10_000
_UNSAFE = re.compile(r'[\s,:"\[\]{}<]')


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
    compile: Callable[[], tuple[Sequence[Tree], Callable[[Floats], Floats]] | None]
    """A function that gives its trees and what turns their sum into a prediction, if the walk covers the model."""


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
        if not (names := model.file.features or own or declared):
            raise PackageError(
                f"{path} does not name its columns; list them in order with `features=`, from "
                + ", ".join(model.known_features)
            )
        if own and set(own) == set(names) and list(names) != own:
            raise PackageError(f"{path} has its columns in the order {', '.join(own)}; leave `features=` out")
        features = model.specs(names)
        info, members = self._described(model.name, model.content, opened, features, model.file.classes)
        columns = _Columns(self.library, opened, features)
        spellings = find_spellings(columns.known_categories(), columns.categories)
        return replace(info, spellings=spellings), members

    def describe_fitted(
        self, name: str, content: bytes, features: Sequence[FeatureSpec], classes: Sequence[str] | None
    ) -> Described:
        return self._described(name, content, self.open(content), features, classes)

    def inspect(self, content: bytes, features: Sequence[FeatureSpec]) -> Fitted:
        model = self.open(content)
        columns, gains = _Columns(self.library, model, features), model.importance()
        shares = {name: float(gain) for name, gain in columns.by_feature(100 * gains / (gains.sum() or 1)).items()}
        return Fitted(shares, None if model.classes else lambda inputs: model.predict(columns.of_inputs(inputs).T))

    def load(
        self, name: str, info: ModelInfo, read: Callable[[str], bytes], declared: Any, compiled: bool
    ) -> Predictor:
        model = self.open(read(model_member(name, self.kind)))
        columns, encoder = _Columns(self.library, model, info.features, info.spellings), Encoder(info.features)

        def matrix(batch: FeatureBatch, inputs: ModelInput) -> Array:
            return columns.of_batch(batch, inputs, self.is_double)

        def contributions(batch: FeatureBatch) -> tuple[float, Mapping[str, Floats]]:
            values = model.contributions(matrix(batch, encoder.encode(batch)).T).astype(np.float64)
            return float(values[0, -1]), columns.by_feature(values.T)

        def predict(batch: FeatureBatch, inputs: ModelInput) -> Array:
            if parts and walk:
                return parts[1](walk.sums(matrix(batch, inputs)))
            return model.predict(matrix(batch, inputs).T)

        parts = model.compile() if compiled else None
        walk = parts and BinaryTrees(parts[0], model.width)
        return Predictor(encoder, predict, contributions, known_categories=columns.known_categories)

    def _described(
        self,
        name: str,
        content: bytes,
        model: MatrixModel,
        features: Sequence[FeatureSpec],
        names: Sequence[str] | None,
    ) -> Described:
        _Columns(self.library, model, features)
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

    _refuse_text(library, features)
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


def _refuse_text(library: str, features: Sequence[FeatureSpec]) -> None:
    for feature in (feature for feature in features if feature.type == "text"):
        raise PackageError(f"{library} takes no text, so switch the feature {feature.name!r} off, or use CatBoost")


class _Columns:
    """The place of each feature in one model's matrix, which has a row for each column here."""

    def __init__(
        self,
        library: str,
        model: MatrixModel,
        features: Sequence[FeatureSpec],
        spellings: Mapping[str, Mapping[str, str]] = {},
    ) -> None:
        _refuse_text(library, features)
        if (width := sum(feature.size or 1 for feature in features)) != model.width:
            raise PackageError(f"the model takes {model.width} columns, but its features have {width}")
        self._features, self._width, self._encoder = features, width, Encoder(features)
        self._starts = dict(
            zip((f.name for f in features), np.cumsum([0, *(f.size or 1 for f in features)]).tolist(), strict=False)
        )
        self._codes: dict[str, dict[bytes, float]] = {}
        for feature in features:
            known = model.categories.get(self._starts[feature.name])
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

    def by_feature(self, values: Array) -> dict[str, Any]:
        """The sum of the rows of each feature's columns."""
        return {f.name: values[self._starts[f.name] :][: f.size or 1].sum(axis=0) for f in self._features}
