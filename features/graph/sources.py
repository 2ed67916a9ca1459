"""Where values enter the graph: the request, the hyperparameters and the package's blobs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from rankstream.features.columns.frame import Arguments
from rankstream.features.columns.layouts import Column, Numbers, Objects, concatenated
from rankstream.features.columns.types import ANY, FLOAT, DataType, Scope, data_type
from rankstream.features.columns.values import freeze
from rankstream.features.graph.nodes import Op


@dataclass(frozen=True)
class Source(Op):
    """A part of the request."""

    name: str
    annotation: type

    def result_type(self, *inputs: DataType) -> DataType:
        return data_type(self.annotation)


class SharedSource(Source):
    scope = Scope.SHARED

    def run(self, arguments: Arguments) -> Column:
        return Objects([getattr(request, self.name) for request in arguments.frame.requests])


class ActionSource(Source):
    scope = Scope.ACTION

    def run(self, arguments: Arguments) -> Column:
        frame = arguments.frame
        return Objects(concatenated(frame.by_row([request.actions for request in frame.requests])))


class SlotSource(Source):
    scope = Scope.ACTION

    def run(self, arguments: Arguments) -> Column:
        pairs = zip(arguments.frame.requests, arguments.frame.layers or (), strict=True)
        return Objects(concatenated([slot] * len(request.actions) for request, own in pairs for slot in own.kinds))


@dataclass(frozen=True)
class Position(Op):
    """Where an action was shown, in training. Anywhere else, every action is scored as if it were first."""

    scope = Scope.ACTION

    def result_type(self, *inputs: DataType) -> DataType:
        return FLOAT

    def run(self, arguments: Arguments) -> Column:
        frame = arguments.frame
        return Numbers(
            np.array(concatenated(frame.by_row(frame.positions)), float) if frame.positions else np.ones(arguments.size)
        )


@dataclass(frozen=True, eq=False)
class Hyperparameter(Op):
    name: str
    default: Any

    def result_type(self, *inputs: DataType) -> DataType:
        return data_type(type(self.default))

    def run(self, arguments: Arguments) -> Column:
        return Objects([freeze(arguments.frame.constants.hyperparameters.get(self.name, self.default))])


@dataclass(frozen=True)
class Blob(Op):
    name: str
    parse: Callable[[bytes], Any]

    def result_type(self, *inputs: DataType) -> DataType:
        return ANY

    def run(self, arguments: Arguments) -> Column:
        return Objects([freeze(self.parse(arguments.frame.constants.read_blob(self.name)))])


@dataclass(frozen=True)
class ModelScore(Op):
    """Its inputs are the model's features, which the package decides. The evaluator runs it itself."""

    scope = Scope.INTERACTION

    model: str
    class_name: str | None = None
    """The class whose probability it is."""

    def result_type(self, *inputs: DataType) -> DataType:
        return FLOAT

    def run(self, arguments: Arguments) -> Column:
        raise AssertionError("a model scores a whole batch")
