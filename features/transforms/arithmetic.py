"""Built-in arithmetic between values."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from rankstream.features.columns.frame import Arguments
from rankstream.features.columns.layouts import Column, Numbers
from rankstream.features.columns.types import FLOAT, DataType, Floats
from rankstream.features.graph.nodes import Input, Node, Op, apply, require


def ratio(numerator: Input, denominator: Input) -> Node:
    """The quotient of two numbers. It is missing when either is, or when the denominator is 0.

    >>> values(ratio(film.price, mean(seen.price)))
    [0.5, 1.5]
    """
    return apply(Elementwise("ratio", divided), numerator, denominator)


def smoothed_rate(successes: Input, trials: Input, *, prior: Input, weight: Input) -> Node:
    """The rate `(successes + prior * weight) / (trials + weight)`. With no counts, that is the prior.

    >>> values(smoothed_rate(film.price, 10, prior=0.1, weight=10))
    [0.15, 0.35]
    """
    return apply(Elementwise("smoothed_rate", _smoothed_rate), successes, trials, prior, weight)


@dataclass(frozen=True)
class Elementwise(Op):
    """An op that applies a NumPy function to numbers."""

    name: str
    function: Callable[..., Floats]

    def result_type(self, *inputs: DataType) -> DataType:
        for given in inputs:
            require(self.name, given, ("float", "int"), "numbers")
        return FLOAT

    def run(self, arguments: Arguments) -> Column:
        return Numbers(self.function(*map(arguments.floats, range(len(arguments.types)))))


def divided(numerator: Floats, denominator: Floats) -> Floats:
    """The quotients, with NaN where the denominator is 0."""
    result = numerator / denominator
    result[denominator == 0] = np.nan
    return result


def _smoothed_rate(successes: Floats, trials: Floats, prior: Floats, weight: Floats) -> Floats:
    successes, trials = (np.where(np.isnan(count), 0, count) for count in (successes, trials))
    return divided(successes + prior * weight, trials + weight)
