"""The op that calls a vectorized function of numbers once for all the features that share it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rankstream.features.columns.frame import Arguments
from rankstream.features.columns.layouts import Block, Column
from rankstream.features.columns.types import Floats, Index
from rankstream.features.compiler.outputs import OutputName
from rankstream.features.errors import BadValue
from rankstream.features.graph.functions import CallFailed, VectorizedCall
from rankstream.features.graph.nodes import Op
from rankstream.features.kernels import Doubles, IntegerMatrix, Integers, Out, kernel


class FeatureFailed(Exception):
    """One of the features of a block has failed. The cause is what it would have raised alone."""

    def __init__(self, feature: OutputName) -> None:
        self.feature = feature


@dataclass(frozen=True, eq=False)
class NumberCalls(Op):
    """An op that gives a block of calls of one function, whose arguments it reads straight from their blocks.

    Such a function works element by element, so it is given the arguments of all the calls end to end.
    """

    calls: Sequence[VectorizedCall]
    features: Sequence[OutputName]
    """The feature that each call gives. It is empty for a single call whose result need not be a number."""
    argument_count: int
    copies: Sequence[Index]
    """For each input, pairs of a column of its block and that column's place among the arguments."""

    def run(self, arguments: Arguments) -> Column:
        frame, step, count = arguments.frame, arguments.step, len(self.calls)
        values = np.empty(self.argument_count * count * arguments.size)
        for step_id, scope, copies in zip(step.inputs, step.input_scopes, self.copies):  # noqa: B905
            block = frame.columns[step_id] or frame.column(step_id)
            is_repeated = scope.per_action != step.scope.per_action
            _copy_columns(block.floats(), copies, is_repeated, frame.row_bounds, arguments.size, values)
        values.setflags(False)  # type: ignore[call-arg]
        length = count * arguments.size
        arrays = [values[number * length : (number + 1) * length] for number in range(self.argument_count)]
        if not self.features:
            return self.calls[0].column_of(arrays, arguments.size)
        try:
            results = self.calls[0].column_of(arrays, length).floats()
        except (CallFailed, BadValue):
            if count == 1:
                raise
            results = self._called_apart(arrays, arguments.size)
        return Block(results, count)

    def _called_apart(self, arrays: Sequence[Floats], size: int) -> Floats:
        """The results of one call after another, so that an error names the feature at fault."""
        results = []
        for number, (call, feature) in enumerate(zip(self.calls, self.features, strict=True)):
            of_call = [array[number * size : (number + 1) * size] for array in arrays]
            try:
                results.append(call.column_of(of_call, size).floats())
            except (CallFailed, BadValue) as error:
                raise FeatureFailed(feature) from error
        return np.concatenate(results)


@kernel
def _copy_columns(
    block: Doubles, copies: IntegerMatrix, is_repeated: bool, row_bounds: Integers, size: int, values: Out[Doubles]
) -> None:
    """A block that `is_repeated` has one value for each request, which each of its action rows gets."""
    requests = len(row_bounds) - 1
    for copy in range(len(copies)):
        target = values[copies[copy, 1] * size :]
        if is_repeated:
            for request in range(requests):
                for row in range(row_bounds[request], row_bounds[request + 1]):
                    target[np.uint64(row)] = block[copies[copy, 0] * requests + request]
        else:
            source = block[copies[copy, 0] * size :]
            for row in range(size):
                target[row] = source[row]
