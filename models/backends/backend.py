"""The interface of a model library."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from rankstream.features.columns.types import Array, Floats
from rankstream.features.columns.values import NO, YES
from rankstream.features.graph.feature_types import FeatureSpec
from rankstream.features.runtime.batch import FeatureBatch
from rankstream.features.runtime.encoder import Encoder, ModelInput
from rankstream.models.backends.info import ModelInfo
from rankstream.models.backends.spellings import KnownCategories
from rankstream.models.errors import PackageError

Described = tuple[ModelInfo, dict[str, bytes]]
"""A model's record in the manifest, and its members."""


LossKind = Literal["order", "differences", "binary", "other"]
"""What a loss learns from: the order of a request's rewards, their differences, or only whether each row earned."""


class ModelFile(NamedTuple):
    """A model's file, with what the user says of it. The rest comes from the file, and then from the code."""

    path: Path
    features: Sequence[str] | None = None
    classes: Sequence[str] | None = None
    meaning: Literal["probability", "regression", "raw"] | None = None
    output: str | None = None


class NewModel(NamedTuple):
    """A model that is about to join a package."""

    name: str
    content: bytes
    file: ModelFile
    """What the user has said of it."""
    known_features: Sequence[str]
    declared_features: Sequence[str] | None
    """The features that the code's `Model` of this name lists."""
    specs: Callable[[Sequence[str]], list[FeatureSpec]]
    """A function from names or patterns to the features that they match. It refuses an unknown one."""


class Predictor(NamedTuple):
    """A model that is loaded. A prediction is one number a row, or a probability for each of its classes."""

    encoder: Encoder
    predict: Callable[[FeatureBatch, ModelInput], Any]
    """A function of a batch, and of what `encoder` has made of it."""
    contributions: Callable[[FeatureBatch], tuple[float, Mapping[str, Floats]]] | None = None
    """A function that gives a base value and each feature's SHAP values, where the library has them."""
    is_trusted: bool = False
    """Whether its predictions are always finite and in range, so that they need no check."""
    known_categories: Callable[[], KnownCategories] = dict


class ModelBackend(Protocol):
    """A model library. Each is listed in `registry.py`, and none runs code from a model's file."""

    kind: str
    """The backend's name in a manifest, and the suffix of its file in a package."""
    tolerance: float
    """How far its predictions may differ between two processors, beyond the goldens' own tolerance."""

    def recognises(self, content: bytes) -> bool:
        """Whether a file is one of this library's, judging by its first bytes."""

    def describe(self, model: NewModel) -> Described:
        """What a package must hold of a model. It raises `PackageError` if the model does not fit the features."""

    def load(
        self, name: str, info: ModelInfo, read: Callable[[str], bytes], declared: Any, compiled: bool
    ) -> Predictor:
        """A package's model. `read` gives a member, and `declared` is what the code's `Model` of this name holds.

        Unless it may be `compiled`, the library itself must score it, since that is what goldens record.
        """


class Labelled(NamedTuple):
    """Rows to learn from, with their labels."""

    inputs: ModelInput
    labels: Floats
    groups: Array
    """The request of each row. A request's rows are together."""
    weights: Floats | None = None
    """Each row's weight. Unless the loss is binary, it is the same within a request."""


class Fitting(NamedTuple):
    """All that a library is given to fit one model. It stops early on `validation`, if there is one."""

    features: Sequence[FeatureSpec]
    training: Labelled
    validation: Labelled | None
    options: Mapping[str, Any]
    threads: int
    progress: Callable[[int, int], None]


class Learner(ModelBackend, Protocol):
    """A model library that `train` can fit. Its `options` are the user's, by the library's own names."""

    def check_options(self, options: Mapping[str, Any]) -> None:
        """Refuse a misspelt setting now, and not after the features of a long log are computed."""

    def loss_kind(self, options: Mapping[str, Any]) -> LossKind:
        """What the loss learns from."""

    def fit(self, fitting: Fitting) -> bytes:
        """The file of a fitted model."""

    def describe_fitted(
        self, name: str, content: bytes, features: Sequence[FeatureSpec], classes: Sequence[str] | None
    ) -> Described:
        """What a package holds of a model that `fit` has made."""

    def inspect(self, content: bytes, features: Sequence[FeatureSpec]) -> "Fitted":
        """What training reports on a model that `fit` has made."""


class Fitted(NamedTuple):
    """A model that has just been fitted."""

    importance: dict[str, float]
    """Each feature's share, in percent, by the library's usual measure."""
    score: Callable[[ModelInput], Floats] | None
    """Its scores, unless it gives several numbers for a row."""


def named_classes(model: str, found: Sequence[str] | None, names: Sequence[str] | None) -> tuple[str, ...] | None:
    """A model's classes, with names in place of those that it knows by number."""
    if names and not found:
        raise PackageError(f"model {model!r} gives one number, and not one for each class; name no classes for it")
    if not (found and names) or set(found) <= set(names):
        return tuple(found) if found else None
    if len(set(names)) < len(names) or not all(number.isdigit() and int(number) < len(names) for number in found):
        raise PackageError(f"model {model!r} has the classes {', '.join(found)}, which {', '.join(names)} do not name")
    return tuple(names[int(number)] for number in found)


def is_no_and_yes(classes: Sequence[str]) -> bool:
    """Whether two classes plainly mean no and yes, in that order."""
    return classes[0].lower() in (*NO, "-1") and classes[1].lower() in YES


def sigmoid(raw: Floats) -> Floats:
    """The probabilities that these log-odds stand for."""
    chances: Floats = 1 / (1 + np.exp(np.minimum(-raw, 700)))
    return chances
