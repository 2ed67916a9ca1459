"""The ops through which values enter the graph: the request, the hyperparameters and the package's blobs."""

from abc import abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from rankstream.features.columns.actions import ActionRows
from rankstream.features.columns.frame import Arguments
from rankstream.features.columns.layouts import Column, Numbers, Objects, concatenated
from rankstream.features.columns.types import ANY, DataType, Scope, data_type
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
    """An op that gives one field of each request."""

    scope = Scope.SHARED

    def run(self, arguments: Arguments) -> Column:
        return Objects([getattr(request, self.name) for request in arguments.frame.requests])


class ActionSource(Source):
    """An op that gives the actions."""

    scope = Scope.ACTION

    def run(self, arguments: Arguments) -> Column:
        frame = arguments.frame
        if not frame.layers:
            return ActionRows([request.actions for request in frame.requests])
        pairs = zip(frame.requests, frame.layers, strict=True)
        return ActionRows([request.actions for request, layers in pairs for _ in layers.kinds])


class SlotSource(Source):
    """An op that gives the slot that each action is scored for."""

    scope = Scope.ACTION

    def run(self, arguments: Arguments) -> Column:
        pairs = zip(arguments.frame.requests, arguments.frame.layers or (), strict=True)
        return Objects(
            concatenated([slot] * len(request.actions) for request, layers in pairs for slot in layers.kinds)
        )


@dataclass(frozen=True)
class Position(Op):
    """An op that gives the position that an action was shown in. Outside training, it is always 1."""

    scope = Scope.ACTION

    def run(self, arguments: Arguments) -> Column:
        frame = arguments.frame
        return Numbers(
            np.array(concatenated(frame.by_row(frame.positions)), float) if frame.positions else np.ones(arguments.size)
        )


@dataclass(frozen=True, eq=False)
class Hyperparameter(Op):
    """An op that gives the value of a hyperparameter."""

    name: str
    default: Any

    def result_type(self, *inputs: DataType) -> DataType:
        return data_type(type(self.default))

    def run(self, arguments: Arguments) -> Column:
        return Objects([freeze(arguments.frame.constants.hyperparameters.get(self.name, self.default))])


@dataclass(frozen=True)
class Blob(Op):
    """An op that gives a parsed file of the package."""

    name: str
    parse: Callable[[bytes], Any]

    def result_type(self, *inputs: DataType) -> DataType:
        return ANY

    def run(self, arguments: Arguments) -> Column:
        return Objects([freeze(self.parse(arguments.frame.constants.read_blob(self.name)))])


@dataclass(frozen=True)
class ColumnBlob(Blob):
    """The base of the blobs that are made from a table's column, and made again when the table is replaced."""

    table: str
    column: str

    @abstractmethod
    def build(self, cells: Iterable[tuple[Any, Any]], revision: int) -> bytes:
        """The blob of a column that has these cells, each after its row's key."""


@dataclass(frozen=True)
class ModelScore(Op):
    """An op that gives a model's score. The package decides its inputs, and the evaluator runs it itself."""

    scope = Scope.INTERACTION

    model: str
    class_name: str | None = None
    """The class whose probability it is."""

    def run(self, arguments: Arguments) -> Column:
        raise AssertionError("a model scores a whole batch")
