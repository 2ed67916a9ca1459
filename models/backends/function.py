"""Models that are plain functions in the user's code."""

from collections.abc import Callable
from typing import Any

from rankstream.features.columns.layouts import object_array
from rankstream.features.columns.types import Array
from rankstream.features.graph.feature_types import FeatureSpec
from rankstream.features.runtime.batch import FeatureBatch
from rankstream.features.runtime.encoder import Encoder
from rankstream.models.backends.backend import Described, ModelBackend, NewModel, Predictor
from rankstream.models.backends.info import ModelInfo
from rankstream.models.errors import PackageError


class FunctionBackend(ModelBackend):
    """The `ModelBackend` of a function that takes an array for each feature. A package holds no file for it."""

    kind, tolerance = "function", 0.0

    def recognises(self, content: bytes) -> bool:
        return False

    def describe(self, model: NewModel) -> Described:
        classes, features = tuple(model.file.classes or ()), tuple(model.specs(model.declared_features or ["*"]))
        return ModelInfo(features, "classes" if classes else "raw", 0, kind=self.kind, classes=classes or None), {}

    def load(
        self, name: str, info: ModelInfo, read: Callable[[str], bytes], declared: Any, compiled: bool
    ) -> Predictor:
        if not callable(declared):
            raise PackageError(f"model {name!r} is a function in the package, but not in the code")
        return Predictor(Encoder(info.features), lambda batch, _: declared(*(_array(batch, f) for f in info.features)))


def _array(batch: FeatureBatch, feature: FeatureSpec) -> Array:
    """A feature's values, as a vectorized function would get them."""
    column = batch.by_action(feature.name)
    if feature.type == "numerical":
        return column.floats().copy()
    return column.vectors() if feature.type == "embedding" else object_array(column.objects())
