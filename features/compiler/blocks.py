"""The ops that fusion adds to a plan. A block computes several columns in one call, and a pick takes one from it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from rankstream.features.columns.frame import Arguments
from rankstream.features.columns.layouts import Block, Column, Numbers, Objects, Rows
from rankstream.features.graph.functions import VectorizedCall
from rankstream.features.graph.nodes import Op
from rankstream.features.kernels import DoubleMatrix, Doubles, Integers, Out, kernel


@dataclass(frozen=True)
class NumberBlock(Op):
    """An op that gives several float columns of the same rows."""

    names: tuple[str, ...]

    def run(self, arguments: Arguments) -> Column:
        rows = arguments.column(0)
        assert isinstance(rows, Rows)
        gather(*rows.store.numbers(self.names), rows.ids, values := np.empty(len(self.names) * len(rows.ids)))
        return Block(values, len(self.names))


@kernel
def gather(cells: DoubleMatrix, places: Integers, ids: Integers, values: Out[Doubles]) -> None:
    """Some columns of `cells` for these rows, one column after another."""
    for column in range(len(places)):
        place, target = np.uint64(places[column]), values[column * len(ids) :]
        for row in range(len(ids)):
            target[row] = cells[np.uint64(ids[row]), place]


@dataclass(frozen=True)
class Stack(Op):
    """An op that gives the lists of several shared inputs, one input after another, so that one lookup serves all."""

    def run(self, arguments: Arguments) -> Column:
        lists: list[Any] = []
        for step_id in arguments.step.inputs:
            lists += arguments.frame.column(step_id).objects()
        return Objects(lists).lists()


@dataclass(frozen=True)
class Unstack(Op):
    """An op that gives the lists of one input of a stack."""

    number: int

    def run(self, arguments: Arguments) -> Column:
        return arguments.column(0).take(np.arange(self.number * arguments.size, (self.number + 1) * arguments.size))


@dataclass(frozen=True)
class NumberCall(Op):
    """A vectorized function of numbers alone, which reads them straight from their blocks."""

    call: VectorizedCall
    rows: tuple[int, ...]
    """The place of each input in its block, or 0 where it is a plain column."""
    gives_feature: bool
    """Whether the result must be a number."""

    def run(self, arguments: Arguments) -> Column:
        frame, step, arrays = arguments.frame, arguments.step, []
        for step_id, scope, row in zip(step.inputs, step.input_scopes, self.rows):  # noqa: B905
            size = frame.sizes[scope]
            array = (frame.columns[step_id] or frame.column(step_id)).floats()[row * size : (row + 1) * size]
            if step.scope.per_action and not scope.per_action:
                array = array.repeat(frame.counts if size > 1 else arguments.size)
            array.setflags(False)  # type: ignore[call-arg]
            arrays.append(array)
        column = self.call.column_of(arrays, arguments.size)
        return column if type(column) is Numbers or not self.gives_feature else Numbers(column.floats())
