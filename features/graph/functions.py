"""The three ways to call a user's function: by row, by batch and by request."""

import functools
import inspect
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise, starmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rankstream.features.columns.frame import Arguments
from rankstream.features.columns.layouts import Column, Numbers, Objects, Vectors, concatenated, object_array
from rankstream.features.columns.types import ANY, STRING, Array, DataType, Scope, data_type
from rankstream.features.columns.values import freeze_all, rough_size, to_floats
from rankstream.features.errors import BadValue, GraphError, brief
from rankstream.features.graph.nodes import Op, RequestWide

_FLOAT = np.dtype(np.float64)
MEMO_SIZE = 10_000
MEMO_BYTES = 64 * 2**20
"""How many results `memoize=True` keeps for a function, in each process."""


class CallFailed(Exception):
    """A user's function raised. The cause is its exception."""


@dataclass(frozen=True)
class Call(Op):
    """The base of the ops that call a user's function."""

    is_costly = True

    function: Callable[..., Any]
    name: str

    def result_type(self, *inputs: DataType) -> DataType:
        try:
            inspect.signature(self.function).bind(*inputs)
        except TypeError as error:
            raise GraphError(f"{self.name} is given {len(inputs)} inputs: {error}") from None
        except ValueError:  # Some built-in functions have no signature.
            pass
        try:
            return data_type(typing.get_type_hints(self.function).get("return", Any))
        except (NameError, TypeError):  # A name local to a function, or a callable with no annotations.
            return ANY


@dataclass(frozen=True)
class PlainCall(Call):
    """An op that calls a function for each row."""

    memoize: bool = False

    def runner(self) -> Callable[[Arguments], Column]:
        return _MemoizedCall(self).run if self.memoize else self.run

    def run(self, arguments: Arguments) -> Column:
        return self.call_rows(self.function, arguments, range(len(arguments.types)))

    def call_rows(self, call: Callable[..., Any], arguments: Arguments, inputs: Sequence[int]) -> Column:
        """The results of `call` on each row of these inputs."""
        columns = [arguments.objects(position) for position in inputs]
        results: list[Any] = []
        calls = map(call, *columns) if columns else starmap(call, [()] * arguments.size)
        try:
            results.extend(calls)
            if len(results) < arguments.size:  # `extend` has taken the function's exception for the end of the rows.
                raise StopIteration
        except Exception as error:
            arguments.blame([failed := len(results)])
            for row in range(failed + 1, arguments.size) if arguments.frame.finds_all_failures else ():
                try:
                    call(*(column[row] for column in columns))
                except Exception:
                    arguments.blame([row])
            values = ", ".join(brief(column[failed]) for column in columns)
            raise CallFailed(f"{self.name}({values}) raised {type(error).__name__}: {error}") from error
        return Numbers(to_floats(results)) if arguments.step.type.kind == "float" else Objects(freeze_all(results))


class _MemoizedCall:
    """Runs a plain function behind a bounded cache. It lives as long as one package."""

    def __init__(self, op: PlainCall) -> None:
        self._op = op
        self._cached: Callable[..., Any] | None = None
        self._added_bytes = 0

    def run(self, arguments: Arguments) -> Column:
        # Constants stay out of the cache's key: a blob need not be hashable.
        scopes = arguments.step.input_scopes
        varying = [position for position, scope in enumerate(scopes) if scope is not Scope.CONSTANT]
        if self._cached is None:
            fixed = [None if scope else arguments.column(i).objects()[0] for i, scope in enumerate(scopes)]
            function = self._op.function

            def call(*values: Any) -> Any:
                given = list(fixed)
                for position, value in zip(varying, values, strict=True):
                    given[position] = value
                result = function(*given)
                # The cache does not tell what it evicts, so this counts all that went in since it was empty.
                self._added_bytes += sum(map(rough_size, (*values, result)))
                if self._added_bytes > MEMO_BYTES:
                    self._added_bytes = 0
                    cached.cache_clear()
                return result

            self._cached = cached = functools.lru_cache(MEMO_SIZE, typed=True)(call)
        return self._op.call_rows(self._cached, arguments, varying)


@dataclass(frozen=True)
class VectorizedCall(Call):
    """An op that calls a function once for a batch, with an array for each input."""

    def result_type(self, *inputs: DataType) -> DataType:
        # The annotation describes the array. Whether its rows are numbers or vectors shows in the result.
        annotation = super().result_type(*inputs).annotation
        return STRING if annotation in (NDArray[np.str_], NDArray[np.object_]) else ANY

    def run(self, arguments: Arguments) -> Column:
        values = []
        for position, scope in enumerate(arguments.step.input_scopes):
            if scope:
                values.append(_read_only(arguments.aligned(position, _array(arguments, position))))
            else:
                values.append(arguments.column(position).objects()[0])
        return self.column_of(values, arguments.size)

    def column_of(self, values: Sequence[Any], size: int) -> Column:
        """The function's result for these arrays."""
        result = self._result(values, size)
        return Numbers(result.copy()) if result.dtype is _FLOAT and result.ndim == 1 else _column(result)

    def _result(self, values: Sequence[Any], size: int) -> Array:
        try:
            result = self.function(*values)
        except Exception as error:
            raise CallFailed(f"{self.name} raised {type(error).__name__}: {error}") from error
        if type(result) is np.ndarray and result.shape == (size,):
            return result
        array = np.asarray(result)
        if array.dtype.kind == "U" and not isinstance(result, np.ndarray):
            array = np.asarray(result, dtype=object)  # Or NumPy would turn the numbers in it into text.
        if array.ndim == 0:
            return np.full(size, array)
        if len(array) != size or array.ndim > 2:
            raise BadValue(result, f"one value for each of {size} rows from {self.name}")
        return array


class PerRequestCall(VectorizedCall, RequestWide):
    """An op that calls a function once for each request, with arrays over its actions."""

    def run(self, arguments: Arguments) -> Column:
        scopes = arguments.step.input_scopes
        inputs = [
            _read_only(_array(arguments, i)) if scope else arguments.column(i).objects()[0]
            for i, scope in enumerate(scopes)
        ]
        results = []
        for request, (first, last) in enumerate(pairwise(arguments.frame.bounds)):
            size = len(arguments.frame.requests[request].actions)
            for start in range(first, last, size or 1):  # Once for each layer.
                end = start + size
                values = [
                    given[start:end] if scope.per_action else given[request] if scope else given
                    for given, scope in zip(inputs, scopes, strict=True)
                ]
                results.append(self._result(values, end - start))
        if len({(result.dtype, result.shape[1:]) for result in results}) > 1:
            return Objects(concatenated(_column(result).objects() for result in results))
        return _column(np.concatenate(results) if results else np.empty(0))


def _array(arguments: Arguments, position: int) -> Array:
    """An input as an array. The form follows from its type, never from the values in this batch."""
    column, column_type = arguments.column(position), arguments.types[position]
    if column_type.kind in ("float", "int"):
        return column.floats()
    if column_type.kind == "embedding" or isinstance(column, Vectors):
        return column.vectors(column_type.size)
    if column_type == ANY:
        try:
            return column.floats()
        except BadValue as error:
            raise CallFailed(f"input {position + 1}: {error}; annotate the type that it returns") from None
    return object_array(column.objects())


def _read_only(array: Array) -> Array:
    view = array.view()
    view.setflags(write=False)
    return view


def _column(array: Array) -> Column:
    if array.ndim == 2:
        return Vectors(array.astype(np.float32, order="C"))
    if array.dtype.kind in "fb":
        return Numbers(array.astype(np.float64))
    # Integers stay objects, since a float would round a large id.
    return Objects(list(map(_as_in_a_float_array, freeze_all(array.tolist()))))


def _as_in_a_float_array(value: Any) -> Any:
    """A value that is the same whether or not the rest of its batch made NumPy choose an array of objects."""
    return None if isinstance(value, float) and np.isnan(value) else float(value) if isinstance(value, bool) else value
