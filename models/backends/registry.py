"""The model libraries that rankstream can serve."""

from collections.abc import Mapping

from rankstream.models.backends.backend import ModelBackend
from rankstream.models.backends.catboost import CatBoostBackend
from rankstream.models.backends.function import FunctionBackend
from rankstream.models.backends.onnx import OnnxBackend

BACKENDS: Mapping[str, ModelBackend] = {
    backend.kind: backend for backend in (CatBoostBackend(), FunctionBackend(), OnnxBackend())
}
"""The backends by name, in the order in which they are shown a file. ONNX takes any file, so it stays last."""
