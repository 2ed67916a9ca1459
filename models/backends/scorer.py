"""One interface over CatBoost, ONNX Runtime and plain functions: a batch in, a prediction for each row out."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rankstream.features.columns.layouts import object_array
from rankstream.features.columns.types import Array, Floats
from rankstream.features.errors import RankstreamError, brief, suggest
from rankstream.features.runtime.batch import FeatureBatch
from rankstream.features.runtime.encoder import Encoder, ModelInput
from rankstream.models.backends.catboost import CatBoostScorer
from rankstream.models.backends.onnx import OnnxScorer
from rankstream.models.errors import PackageError
from rankstream.models.packages.manifest import ModelInfo, flat_model_member, model_member

_SLACK = 1e-4
"""A sum of float32 votes can pass 1."""


class Scorer:
    """A prediction is one number, or for a model with `classes` a probability for each.

    `read` gives a member of the package, and `function` is what the code declares under the model's name.
    """

    def __init__(
        self, name: str, info: ModelInfo, read: Callable[[str], bytes], function: Any, flat: bool = True
    ) -> None:
        self.name, self.info = name, info
        self._catboost: CatBoostScorer | None = None
        self.encoder = Encoder(info.features)
        self._predict: Callable[[FeatureBatch, ModelInput], Any]
        if info.kind == "catboost":
            self._catboost = CatBoostScorer(read(model_member(name)))
            columns = info.flat_columns if flat else None
            rewritten = None if columns is None else (read(flat_model_member(name)), columns)
            self.encoder, score = self._catboost.scoring(info.features, rewritten)
            self._predict = lambda _, inputs: score(inputs)
            if info.classes and not self._catboost.classes:
                self._predict = lambda _, inputs: np.column_stack([1 - (chances := score(inputs)), chances])
        elif info.kind == "onnx":
            session = OnnxScorer(read(model_member(name, "onnx")), info.output)
            session.check(info.features)
            self._predict = lambda _, inputs: session.predict(info.features, inputs)
        elif callable(function):
            self._predict = lambda batch, _: function(*(_array(batch, one.name, one.type) for one in info.features))
        else:
            raise PackageError(f"model {name!r} is a function in the package, but not in the code")

    def predict(self, batch: FeatureBatch, inputs: ModelInput | None = None) -> Array:
        """`inputs` are the encoder's, if the caller has them already."""
        rows, classes = len(batch.frame.owner), self.info.classes
        shape = (rows, len(classes)) if classes else (rows,)
        if not rows:
            return np.empty(shape)
        inputs = inputs or self.encoder.encode(batch)
        try:
            result = np.asarray(self._predict(batch, inputs), np.float64)
        except RankstreamError:
            raise
        except Exception as error:
            names = brief(", ".join(one.name for one in self.info.features))
            raise RankstreamError(f"model {self.name!r} failed on {names}: {type(error).__name__}: {error}") from error
        if result.shape != shape or (self._catboost is None and not np.isfinite(result).all()):
            raise self._refusal(result, f"finite numbers of the shape {shape}")
        is_chance = self._catboost is None and self.info.score in ("classes", "probability")
        if is_chance and not -_SLACK <= result.min() <= result.max() <= 1 + _SLACK:
            raise self._refusal(result, "probabilities, as after a softmax or a sigmoid,")
        return result

    def _refusal(self, result: Array, wanted: str) -> RankstreamError:
        return RankstreamError(f"expected {wanted} from model {self.name!r}, and got {brief(result.tolist())}")

    def column(self, class_name: str | None) -> int | None:
        """Where a class is in a prediction. Of two classes, the second is the score."""
        classes = self.info.classes or ()
        if class_name in classes:
            return classes.index(class_name)
        if class_name is None and len(classes) in (0, 2):
            return 1 if classes else None
        raise PackageError(
            f"a score from model {self.name!r} must name one of its classes; {suggest(class_name or '', classes)}"
        )

    def score(self, batch: FeatureBatch, class_name: str | None = None, inputs: ModelInput | None = None) -> Floats:
        predictions, column = self.predict(batch, inputs), self.column(class_name)
        return predictions if column is None else predictions[:, column]

    def contributions(self, batch: FeatureBatch) -> tuple[float, Mapping[str, Floats]] | None:
        """SHAP values, where the model has them."""
        if self._catboost is None or self.info.classes:
            return None
        encoder = Encoder(self.info.features)
        return self._catboost.contributions(encoder, encoder.encode(batch))


def _array(batch: FeatureBatch, name: str, kind: str) -> Array:
    """As a vectorized function would get it."""
    column = batch.by_action(name)
    return (
        column.floats().copy()
        if kind == "numerical"
        else column.vectors()
        if kind == "embedding"
        else object_array(column.objects())
    )
