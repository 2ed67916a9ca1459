"""What a package records of a model."""

from typing import Literal

from msgspec import Struct

from rankstream.features.graph.feature_types import FeatureSpec


def model_member(name: str, kind: str = "catboost") -> str:
    """The name of a model's file in a package."""
    return f"models/{name}.{'cbm' if kind == 'catboost' else kind}"


Meaning = Literal["probability", "regression", "classes", "raw"]
"""What a prediction is: a chance, the label's expected value, a chance for each class, or only an order."""


class ModelInfo(Struct, frozen=True):
    """A manifest's record of one model."""

    features: tuple[FeatureSpec, ...]
    score: Meaning
    trees: int
    kind: str = "catboost"
    """The name of its backend."""
    classes: tuple[str, ...] | None = None
    owner: str | None = None
    """The algorithm and version that it is from, where that is another."""
    output: str | None = None
    """The name of an ONNX model's output that counts. By default its last."""
    spellings: dict[str, dict[str, str]] = {}
    """For each categorical feature, the categories that a model from elsewhere knows in another spelling."""

    def members(self, name: str) -> list[str]:
        """The names of the model's files in its package."""
        return [] if self.kind == "function" else [model_member(name, self.kind)]
