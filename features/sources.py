"""Where values enter the graph: the request, the hyperparameters and the package's blobs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rankstream.features.columns import Column, Objects, concatenated
from rankstream.features.datatypes import ANY, DataType, Scope, data_type
from rankstream.features.frame import Arguments
from rankstream.features.nodes import Op
from rankstream.features.values import freeze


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
        return Objects(concatenated([request.actions for request in arguments.frame.requests]))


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
