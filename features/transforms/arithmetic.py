"""Built-in arithmetic between values."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from rankstream.features.columns.frame import Arguments
from rankstream.features.columns.layouts import Column, Numbers
from rankstream.features.columns.types import FLOAT, DataType
from rankstream.features.graph.nodes import Input, Node, Op, apply, require
from rankstream.features.kernels import Doubles, Out, kernel


def ratio(numerator: Input, denominator: Input) -> Node:
    """The quotient of two numbers. It is missing when either is, or when the denominator is 0.

    >>> values(ratio(film.price, mean(seen.price)))
    [0.5, 1.5]
    """
    return apply(Elementwise("ratio", _ratio), numerator, denominator)


def smoothed_rate(successes: Input, trials: Input, *, prior: Input, weight: Input) -> Node:
    """The rate `(successes + prior * weight) / (trials + weight)`. With no counts, that is the prior.

    >>> values(smoothed_rate(film.price, 10, prior=0.1, weight=10))
    [0.15, 0.35]
    """
    return apply(Elementwise("smoothed_rate", _smoothed_rate), successes, trials, prior, weight)


@dataclass(frozen=True)
class Elementwise(Op):
    """An op that applies a kernel, or a NumPy function, to numbers. That writes to its last argument."""

    name: str
    function: Callable[..., None]

    def result_type(self, *inputs: DataType) -> DataType:
        for given in inputs:
            require(self.name, given, ("float", "int"), "numbers")
        return FLOAT

    def run(self, arguments: Arguments) -> Column:
        self.function(*map(arguments.floats, range(len(arguments.types))), result := np.empty(arguments.size))
        return Numbers(result)


@kernel
def _ratio(numerator: Doubles, denominator: Doubles, result: Out[Doubles]) -> None:
    for row in range(len(result)):
        result[row] = numerator[row] / denominator[row] if denominator[row] else np.nan


@kernel
def _smoothed_rate(successes: Doubles, trials: Doubles, prior: Doubles, weight: Doubles, result: Out[Doubles]) -> None:
    for row in range(len(result)):
        above = (0 if np.isnan(successes[row]) else successes[row]) + prior[row] * weight[row]
        below = (0 if np.isnan(trials[row]) else trials[row]) + weight[row]
        result[row] = above / below if below else np.nan
