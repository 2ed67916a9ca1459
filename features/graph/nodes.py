"""The graph as it is declared: expressions, and the handles through which users build them."""

from __future__ import annotations

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Generic, ParamSpec, TypeVar

import numpy as np

from rankstream.features.columns.layouts import Column, Numbers, Objects, object_array
from rankstream.features.columns.types import FLOAT, DataType, Scope, data_type, field_types, list_of
from rankstream.features.columns.values import as_text
from rankstream.features.errors import GraphError, brief, suggest
from rankstream.features.kernels import Doubles, Out, kernel

if TYPE_CHECKING:
    from rankstream.features.columns.frame import Arguments

P = ParamSpec("P")
R = TypeVar("R")


class Op(ABC):
    """One kind of computation. Equal ops on the same inputs are computed once, so ops are frozen."""

    scope: ClassVar[Scope] = Scope.CONSTANT
    """What the op varies with, beyond its inputs."""
    is_costly: ClassVar[bool] = False
    """Whether its result is worth keeping with a table's row, where it depends on that row alone."""
    tolerance: ClassVar[float] = 0.0
    """How far its numbers may differ between two batches or two processors, beyond rounding."""

    def result_type(self, *inputs: DataType) -> DataType:
        """The type of the result, which by default is a number. It raises `GraphError` if the inputs do not fit."""
        return FLOAT

    @abstractmethod
    def run(self, arguments: Arguments) -> Column:
        """The op's column for one batch."""

    def runner(self) -> Callable[[Arguments], Column]:
        """What one evaluator calls for each batch. An op that remembers things returns a new one."""
        return self.run


class RequestWide(Op):
    """The base of the ops whose result for one action depends on the other actions of its request."""

    scope = Scope.INTERACTION


def caller() -> str:
    """The `file:line` of the user's code that is declaring something."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(
        ("rankstream.features.", "rankstream.models.", "rankstream.ranking.")
    ):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


@dataclass(frozen=True, eq=False)
class Expression:
    """An op with its inputs, and the place in the user's code that declared it."""

    op: Op | str
    """A string refers to the value or feature of that name."""
    inputs: tuple[Expression, ...] = ()
    where: str = field(default_factory=caller)


def _operator(symbol: str, reflected: bool = False) -> Callable[[Node, Any], Node]:
    return lambda node, other: apply(Operator(symbol), *((other, node) if reflected else (node, other)))


class Node:
    """A value in a feature graph. `node.name` and `node["name"]` select a field or a column.

    Arithmetic, comparisons, `&`, `|` and `~` give nodes too. It has no public attributes,
    so that none can hide a user's field.

    >>> values((film["genre"] == "noir") & (film.price < 5))
    [1.0, 0.0]
    """

    __iter__ = None
    __array_ufunc__ = None  # So that a NumPy number on the left leaves the operator to the node.
    __hash__ = object.__hash__
    __eq__, __ne__ = _operator("=="), _operator("!=")  # type: ignore[assignment]
    __lt__, __le__, __gt__, __ge__ = _operator("<"), _operator("<="), _operator(">"), _operator(">=")
    __add__, __radd__ = _operator("+"), _operator("+", True)
    __sub__, __rsub__ = _operator("-"), _operator("-", True)
    __mul__, __rmul__ = _operator("*"), _operator("*", True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", True)
    __floordiv__, __rfloordiv__ = _operator("//"), _operator("//", True)
    __mod__, __rmod__ = _operator("%"), _operator("%", True)
    __pow__, __rpow__ = _operator("**"), _operator("**", True)
    __and__, __rand__ = _operator("&"), _operator("&", True)
    __or__, __ror__ = _operator("|"), _operator("|", True)

    def __init__(self, expression: Expression) -> None:
        self._expression = expression

    def __getitem__(self, name: str) -> Node:
        return apply(Field(name), self)

    def __getattr__(self, name: str) -> Node:
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name]

    def __bool__(self) -> bool:
        raise GraphError(f"{caller()}: a node has no value yet; use &, | and ~, or put the condition in a function")

    def __neg__(self) -> Node:
        return 0 - self

    def __abs__(self) -> Node:
        return apply(Operator("abs"), self)

    def __invert__(self) -> Node:
        return apply(Operator("~"), self)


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
    """The expression behind a node, or a constant one for a literal."""
    if isinstance(value, Node):
        return value._expression
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, int | float | str):
        return Expression(Constant(value, type(value)))
    raise GraphError(
        f"{caller()}: {brief(value)} is not a node; a decorator takes its inputs, "
        "as in @graph.numerical(graph.action.price)"
    )


def apply(op: Op, *inputs: Input) -> Node:
    """A node for an op on these inputs."""
    return Node(Expression(op, tuple(map(expression_of, inputs))))


@dataclass(frozen=True)
class Constant(Op):
    """An op that gives a literal."""

    value: Any
    annotation: type

    def result_type(self, *inputs: DataType) -> DataType:
        return data_type(self.annotation)

    def run(self, arguments: Arguments) -> Column:
        return Objects([self.value])


_SYMBOLS = ("==", "!=", "<", "<=", ">", ">=", "&", "|", "~", "+", "-", "*", "/", "//", "%", "**", "abs")


@dataclass(frozen=True)
class Operator(Op):
    """Arithmetic, a comparison or logic. True is 1. A missing input or an infinite result gives a missing value."""

    symbol: str

    def result_type(self, *inputs: DataType) -> DataType:
        kinds = ("float", "int", "str") if self.symbol in ("==", "!=") else ("float", "int")
        for given in inputs:
            require(self.symbol, given, kinds, "numbers or strings" if "str" in kinds else "numbers")
        return FLOAT

    def run(self, arguments: Arguments) -> Column:
        positions, kinds = range(len(arguments.types)), {given.kind for given in arguments.types}
        if self.symbol in ("==", "!=") and "float" not in kinds:
            # As text, like keys: a float could not tell two long ids apart.
            inputs = [object_array([_comparable(value) for value in arguments.objects(at)]) for at in positions]
            missing = np.array([[value is None for value in values] for values in inputs]).any(axis=0)
            return Numbers(np.where(missing, np.nan, (inputs[0] == inputs[1]) == (self.symbol == "==")))
        result = np.empty(arguments.size)
        _operate(_SYMBOLS.index(self.symbol), arguments.floats(0), arguments.floats(len(positions) - 1), result)
        return Numbers(result)


@kernel
def _operate(symbol: int, left: Doubles, right: Doubles, result: Out[Doubles]) -> None:
    """`symbol` is a position in `_SYMBOLS`."""
    for row in range(len(result)):
        a, b = left[row], right[row]
        if symbol < 9:
            truths = (a == b, a != b, a < b, a <= b, a > b, a >= b, a != 0 and b != 0, a != 0 or b != 0, a == 0)
            value = 1.0 if truths[symbol] else 0.0
        elif symbol < 13:
            value = (a + b, a - b, a * b, a / b)[symbol - 9]
        else:
            value = a // b if symbol == 13 else a % b if symbol == 14 else a**b if symbol == 15 else abs(a)
        result[row] = value if np.isfinite(value) and not (np.isnan(a) or np.isnan(b)) else np.nan


def _comparable(value: Any) -> Any:
    if isinstance(value, float) and not value.is_integer():
        return None if np.isnan(value) else value
    return as_text(int(value) if isinstance(value, bool) else value)


@dataclass(frozen=True)
class Pick(Op):
    """An op that gives one column of a block."""

    row: int

    def run(self, arguments: Arguments) -> Column:
        size = arguments.size
        return Numbers(arguments.column(0).floats()[self.row * size : (self.row + 1) * size])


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
        if arguments.types[0].item:
            return self._select(arguments.column(0), arguments.types[0])
        column = arguments.column(0).field(self.name)
        # Floats are converted once, so that every reader sees NaN and `None` as the same missing value.
        return Numbers(column.floats()) if arguments.step.type.kind == "float" else column

    def _select(self, source: Column, source_type: DataType) -> Column:
        if source_type.item is None:
            return source.field(self.name)
        lists = source.lists()
        return lists.with_items(self._select(lists.items, source_type.item)).present()


def require(name: str, given: DataType, kinds: Sequence[str], expected: str) -> None:
    """Check an op's input at compile time. A value of unknown type is checked when it arrives."""
    if given.kind != "any" and given.kind not in kinds:
        raise GraphError(f"{name} takes {expected}, not {given}")
