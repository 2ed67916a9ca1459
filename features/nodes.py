"""The graph as it is declared: expressions, and the handles through which users build them."""

from __future__ import annotations

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Generic, ParamSpec, TypeVar

from rankstream.features.columns import Column, Numbers, Objects
from rankstream.features.datatypes import DataType, Scope, data_type, field_types, list_of
from rankstream.features.errors import GraphError, brief, suggest

if TYPE_CHECKING:
    from rankstream.features.frame import Arguments

P = ParamSpec("P")
R = TypeVar("R")


class Op(ABC):
    """One kind of computation. Equal ops on the same inputs are computed once, so ops are frozen."""

    scope: ClassVar[Scope] = Scope.CONSTANT
    """What the op varies with, beyond its inputs."""

    @abstractmethod
    def result_type(self, *inputs: DataType) -> DataType:
        """Raises GraphError if the op cannot take these inputs."""

    @abstractmethod
    def run(self, arguments: Arguments) -> Column: ...

    def runner(self) -> Callable[[Arguments], Column]:
        """What one evaluator calls for each batch. An op that remembers things returns a new one."""
        return self.run


def caller() -> str:
    """`file:line` of the user's code that is declaring something."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("rankstream.features."):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


@dataclass(frozen=True, eq=False)
class Expression:
    op: Op | str
    """A string refers to the value or feature of that name."""
    inputs: tuple[Expression, ...] = ()
    where: str = field(default_factory=caller)


class Node:
    """A value in a feature graph. `node.name` and `node["name"]` select a field or a column.

    It has no public attributes, so that none can hide a user's field.
    """

    __iter__ = None

    def __init__(self, expression: Expression) -> None:
        self._expression = expression

    def __getitem__(self, name: str) -> Node:
        return apply(Field(name), self)

    def __getattr__(self, name: str) -> Node:
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name]

    def __bool__(self) -> bool:
        raise GraphError(f"{caller()}: a node has no value yet; put the condition in a function")


class Function(Node, Generic[P, R]):
    """A decorated function: a node of the graph, which a unit test can still call."""

    def __init__(self, expression: Expression, function: Callable[P, R]) -> None:
        super().__init__(expression)
        self.__wrapped__ = function
        self.__doc__ = function.__doc__

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.__wrapped__(*args, **kwargs)


Input = Node | float | str
"""A node, or a literal that stands for itself."""


def expression_of(value: Input) -> Expression:
    if isinstance(value, Node):
        return value._expression
    if isinstance(value, int | float | str):
        return Expression(Constant(value, type(value)))
    raise GraphError(
        f"{caller()}: {brief(value)} is not a node; a decorator takes its inputs, "
        "as in @graph.numerical(graph.action.price)"
    )


def apply(op: Op, *inputs: Input) -> Node:
    return Node(Expression(op, tuple(map(expression_of, inputs))))


@dataclass(frozen=True)
class Constant(Op):
    value: Any
    annotation: type

    def result_type(self, *inputs: DataType) -> DataType:
        return data_type(self.annotation)

    def run(self, arguments: Arguments) -> Column:
        return Objects([self.value])


@dataclass(frozen=True)
class Field(Op):
    """A struct's field or a row's column. Over a list of them: the values that are present."""

    name: str

    def result_type(self, *inputs: DataType) -> DataType:
        (source,) = inputs
        if source.item:
            return list_of(self.result_type(source.item))
        if source.kind not in ("struct", "row"):
            raise GraphError(f"a value of type {source} has no field {self.name!r}")
        fields = field_types(source.owner) if source.kind == "struct" else source.owner.columns
        if self.name not in fields:
            raise GraphError(f"{source} has no field {self.name!r}; {suggest(str(self.name), fields)}")
        return fields[self.name]

    def run(self, arguments: Arguments) -> Column:
        source = arguments.column(0)
        return typed(self._select(source, arguments.types[0]), arguments.step.type)

    def _select(self, source: Column, source_type: DataType) -> Column:
        if source_type.item is None:
            return source.field(self.name)
        lists = source.lists()
        return lists.with_items(self._select(lists.items, source_type.item)).present()


def typed(column: Column, column_type: DataType) -> Column:
    """Convert floats once, so that every reader sees NaN and `None` as the same missing value."""
    if column_type.kind == "float" and not isinstance(column, Numbers):
        return Numbers(column.floats())
    return column


def require(name: str, given: DataType, kinds: Sequence[str], expected: str) -> None:
    """Check an op's input at compile time. A value of unknown type is checked when it arrives."""
    if given.kind != "any" and given.kind not in kinds:
        raise GraphError(f"{name} takes {expected}, not {given}")
