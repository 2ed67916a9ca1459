"""A package's model, whatever its library, with a check on what it returns."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from rankstream.features.columns.types import Array, Floats
from rankstream.features.errors import RankstreamError, brief, suggest
from rankstream.features.kernels import Doubles, kernel
from rankstream.features.runtime.batch import FeatureBatch
from rankstream.features.runtime.encoder import ModelInput
from rankstream.models.backends.info import ModelInfo
from rankstream.models.backends.registry import BACKENDS
from rankstream.models.errors import PackageError

_SLACK = 1e-4
"""How far a probability may be out of range. A sum of float32 votes can pass 1."""
_LARGEST = sys.float_info.max


class Scorer:
    """A loaded model. `read` gives a member of the package, and `declared` is what the code has under its name."""

    def __init__(
        self, name: str, info: ModelInfo, read: Callable[[str], bytes], declared: Any, compiled: bool = True
    ) -> None:
        if info.kind not in BACKENDS:
            raise PackageError(f"model {name!r} is of the kind {brief(info.kind)}, which this release cannot serve")
        self.name, self.info, self.backend = name, info, BACKENDS[info.kind]
        self.encoder, self._predict, contributions, self._is_trusted, self.known_categories = self.backend.load(
            name, info, read, declared, compiled
        )
        self.contributions = None if info.classes else contributions
        self._range = (-_SLACK, 1 + _SLACK) if info.score in ("classes", "probability") else (-_LARGEST, _LARGEST)

    def predict(self, batch: FeatureBatch, inputs: ModelInput | None = None) -> Array:
        """A number for each row, or a probability for each class. `inputs` are the encoder's, if they are at hand."""
        rows, classes = batch.frame.size, self.info.classes
        shape = (rows, len(classes)) if classes else (rows,)
        if not rows:
            return np.empty(shape)
        inputs = inputs or self.encoder.encode(batch)
        try:
            result = np.asarray(self._predict(batch, inputs), np.float64, order="C")
        except RankstreamError:
            raise
        except Exception as error:
            names = brief(", ".join(feature.name for feature in self.info.features))
            raise RankstreamError(f"model {self.name!r} failed on {names}: {type(error).__name__}: {error}") from error
        if result.shape != shape:
            raise self._refusal(result, f"finite numbers of the shape {shape}")
        if self._is_trusted or _are_within(result.ravel(), *self._range):
            return result
        if not np.isfinite(result).all():
            raise self._not_finite(batch, result)
        raise self._refusal(result, "probabilities, as after a softmax or a sigmoid,")

    def score(self, batch: FeatureBatch, class_name: str | None = None, inputs: ModelInput | None = None) -> Floats:
        """One number for each row: the prediction, or the probability of one class."""
        if batch.frame.size:
            inputs = inputs or self.encoder.encode(batch)
            batch.frame.missing_counts.append((self.encoder.counted, self.encoder.count_missing(batch, inputs)))
        predictions, column = self.predict(batch, inputs), self.column(class_name)
        return predictions if column is None else predictions[:, column].copy()

    def column(self, class_name: str | None) -> int | None:
        """The place of a class in a prediction. Of two classes, the second is the score."""
        classes = self.info.classes or ()
        if class_name in classes:
            return classes.index(class_name)
        if class_name is None and len(classes) in (0, 2):
            return 1 if classes else None
        raise PackageError(
            f"a score from model {self.name!r} must name one of its classes; {suggest(class_name or '', classes)}"
        )

    def _not_finite(self, batch: FeatureBatch, result: Array) -> RankstreamError:
        row = int(np.argwhere(~np.isfinite(result))[0, 0])
        inputs = ", ".join(f"{spec.name}={brief(batch.values(spec.name)[row])}" for spec in self.info.features[:20])
        return RankstreamError(
            f"expected finite numbers from model {self.name!r}, and got {brief(result[row].tolist())} for action "
            f"{brief(batch.action_id(row))}, whose inputs are {inputs}"
        )

    def _refusal(self, result: Array, wanted: str) -> RankstreamError:
        return RankstreamError(f"expected {wanted} from model {self.name!r}, and got {brief(result.tolist())}")


@kernel
def _are_within(values: Doubles, lowest: float, highest: float) -> bool:
    """NaN is within no range."""
    within = 0
    for value in values:
        within += lowest <= value <= highest
    return within == len(values)
