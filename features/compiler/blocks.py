"""The ops that fusion adds to a plan. A block computes several columns in one call, and a pick takes one from it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from rankstream.features.columns.frame import Arguments
from rankstream.features.columns.layouts import Block, Column, Objects, Rows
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
