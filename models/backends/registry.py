"""The model libraries that rankstream can serve."""

from collections.abc import Mapping

from rankstream.models.backends.backend import Learner, ModelBackend
from rankstream.models.backends.catboost import CatBoostBackend
from rankstream.models.backends.function import FunctionBackend
from rankstream.models.backends.lightgbm import LightGbmBackend
from rankstream.models.backends.onnx import OnnxBackend
from rankstream.models.backends.xgboost import XgboostBackend

LEARNERS: Mapping[str, Learner] = {
    learner.kind: learner for learner in (CatBoostBackend(), LightGbmBackend(), XgboostBackend())
}
"""The libraries that `train` can fit, by name."""
BACKENDS: Mapping[str, ModelBackend] = {
    backend.kind: backend for backend in (*LEARNERS.values(), FunctionBackend(), OnnxBackend())
}
"""The backends by name, in the order in which they are shown a file. ONNX takes any file, so it stays last."""
