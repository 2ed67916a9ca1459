"""A model's score as a node of the graph, for stacking and blending."""

from dataclasses import dataclass

from rankstream.features.columns import Column
from rankstream.features.datatypes import FLOAT, DataType, Scope
from rankstream.features.frame import Arguments
from rankstream.features.nodes import Op


@dataclass(frozen=True)
class ModelScore(Op):
    """Its inputs are the model's features, which the package decides. The evaluator runs it itself."""

    scope = Scope.INTERACTION

    model: str
    label: str | None = None
    """The class whose probability it is."""

    def result_type(self, *inputs: DataType) -> DataType:
        return FLOAT

    def run(self, arguments: Arguments) -> Column:
        raise AssertionError("a model scores a whole batch")
