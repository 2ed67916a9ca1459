"""Recipes: descriptions of how a node is computed, which are equal where two programs compute it in the same way.

A recipe takes in the user's functions, with the constants and the helpers that they name. A library's code goes by its
name. So does an object that has no state to copy, such as a lock or a connection.
"""

import dis
import inspect
import logging
import re
import sysconfig
from collections.abc import Callable, Mapping, Set
from enum import Enum
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from rankstream.features.graph.nodes import Expression
from rankstream.features.graph.sources import Source

_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_PLAIN_TYPES = (str, bytes, int, float, type(None))
_NO_BEHAVIOUR = ("__module__", "__doc__", "__dict__", "__weakref__", "__firstlineno__", "__annotations__")


def recipe(expression: Expression, recipe_of_name: Callable[[str], object]) -> object:
    """The recipe of a node. `recipe_of_name` gives that of a value or a feature which it refers to by name."""
    op = expression.op
    if isinstance(op, str):
        return recipe_of_name(op)
    if isinstance(op, Source):  # Each algorithm has its own types of request and action.
        return type(op).__name__, op.name
    inputs = [recipe(given, recipe_of_name) for given in expression.inputs]
    table = getattr(op, "table", None)
    settings = getattr(table, "name", None) or _Describer().describe(vars(op))
    return type(op).__name__, settings, inputs


class _Describer:
    """The describer of one value and of all that it refers to."""

    def __init__(self) -> None:
        self._open: list[object] = []
        self._names: tuple[str, ...] = ()
        """The names in the function that is being described, which are all that it can take from a module."""

    def describe(self, value: Any) -> object:
        if isinstance(value, _PLAIN_TYPES) and not isinstance(value, Enum):
            return repr(value)
        if any(value is outer for outer in self._open):
            return "itself"
        self._open.append(value)
        description = self._parts(value)
        self._open.pop()
        return description

    def _parts(self, value: Any) -> object:
        if isinstance(value, Mapping):
            return [(self.describe(key), self.describe(item)) for key, item in value.items()]
        if isinstance(value, list | tuple):
            return list(map(self.describe, value))
        if isinstance(value, Set):
            return sorted(repr(self.describe(item)) for item in value)
        if isinstance(value, np.ndarray | np.generic):
            return self.describe(value.tolist())
        if isinstance(value, re.Pattern):
            return value.pattern, value.flags
        if isinstance(value, Enum):
            return value.name, self.describe(value.value)
        if isinstance(value, CodeType):
            return [(step.opname, self.describe(step.argval)) for step in dis.get_instructions(value)]
        return self._callable_parts(value)

    def _callable_parts(self, value: Any) -> object:
        if isinstance(value, partial):
            return self.describe([value.func, value.args, value.keywords])
        if isinstance(value, MethodType):
            return self.describe([value.__func__, value.__self__])
        if isinstance(value, property):
            return self.describe(value.fget)
        if hasattr(value, "__wrapped__") and not isinstance(value, FunctionType):
            return self.describe(value.__wrapped__)
        if isinstance(value, FunctionType):
            return self._function_parts(value)
        if isinstance(value, ModuleType | type):
            return value.__name__ if _is_of_library(value) else self._members(value)
        if inspect.isroutine(value) or isinstance(value, np.ufunc):
            return value.__name__, self.describe(getattr(value, "__self__", None))
        return self._object_parts(value)

    def _function_parts(self, function: FunctionType) -> object:
        captured = [cell.cell_contents for cell in function.__closure__ or () if cell != CellType()]
        if _is_of_library(function):
            return function.__module__, function.__qualname__, self.describe(captured)
        outer_names, self._names = self._names, _names_in(function.__code__)
        used = [function.__globals__[name] for name in self._names if name in function.__globals__]
        parts = self.describe([function.__code__, used, captured, function.__defaults__, function.__kwdefaults__])
        self._names = outer_names
        return parts

    def _members(self, owner: ModuleType | type) -> object:
        if isinstance(owner, ModuleType):
            return self.describe({name: vars(owner)[name] for name in self._names if name in vars(owner)})
        members = {name: member for name, member in vars(owner).items() if name not in _NO_BEHAVIOUR}
        return self.describe([owner.__bases__, members])

    def _object_parts(self, value: Any) -> object:
        """An object goes by its class and its state, which is what `copy` would take of it."""
        try:
            _, *state = (None,) if isinstance(value, logging.Logger) else value.__reduce_ex__(4)
        except Exception:  # Each such class refuses in its own way.
            state = []
        return self.describe([type(value), *state])


def _names_in(code: CodeType) -> tuple[str, ...]:
    """The globals and the attributes that some code names, with those of the functions inside it."""
    inner_codes = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return (*code.co_names, *(name for inner in inner_codes for name in _names_in(inner)))


def _is_of_library(value: ModuleType | type | FunctionType) -> bool:
    module = inspect.getmodule(value)
    if module is None or module.__name__ == "__main__":
        return False
    file = getattr(module, "__file__", None)
    return file is None or file.startswith(_LIBRARY_FOLDERS) or module.__name__.partition(".")[0] == "rankstream"
