"""The order of each request's values, from the highest down, and the search of sorted values."""

import numpy as np

from rankstream.features.columns.types import Array, Floats, Index
from rankstream.features.kernels import Doubles, Integers, Out, kernel, subroutine

_RUN = 128


def descending_order(values: Floats, bounds: Index) -> Index:
    """For each span between two `bounds`, its positions from its own start. Ties keep their order, and NaN is last."""
    order = np.empty(len(values), np.intp)
    _sort(values, bounds, order, np.empty(len(values), np.intp))
    return order


@subroutine
def count_below(ordered: Array, value: float) -> int:
    """How many of some ascending values are below this one."""
    low, high = 0, len(ordered)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if ordered[middle] < value else (low, middle)
    return low


@subroutine
def place_in(ordered: Array, value: float) -> int:
    """The place of a value among some ascending ones, or their number if it is not there."""
    place = count_below(ordered, value)
    is_found = place < len(ordered) and ordered[place] == value
    return place if is_found else len(ordered)


@kernel
def _sort(values: Doubles, bounds: Integers, order: Out[Integers], spare: Out[Integers]) -> None:
    """A merge sort of short runs, in which a value's place is the count of those before it, so nothing branches."""
    for span in range(len(bounds) - 1):
        start, end = bounds[span], bounds[span + 1]
        keys, source, target, size = values[start:end], order[start:end], spare[start:end], end - start
        for first in range(0, size, _RUN):
            _sort_run(keys[first : first + _RUN], source[first : first + _RUN], first)
        width = _RUN
        while width < size:
            for first in range(0, size, 2 * width):
                left, middle, last = first, min(first + width, size), min(first + 2 * width, size)
                right = middle
                for at in range(first, last):
                    if right == last or (left < middle and not _precedes(keys[source[right]], keys[source[left]])):
                        target[at], left = source[left], left + 1
                    else:
                        target[at], right = source[right], right + 1
            for at in range(size):
                source[at] = target[at]
            width *= 2


@subroutine
def _sort_run(keys: Array, order: Array, offset: int) -> None:
    for at in range(len(keys)):
        order[at] = -1
    last = len(keys)
    for at in range(len(keys) - 1, -1, -1):
        if np.isnan(keys[at]):
            last -= 1
            order[last] = offset + at
    for at in range(len(keys)):
        key, place = keys[at], 0
        for other in range(len(keys)):
            place += keys[other] > key
        if not np.isnan(key):
            while order[place] >= 0:
                place += 1
            order[place] = offset + at


@subroutine
def _precedes(key: float, other: float) -> bool:
    return key > other or (np.isnan(other) and not np.isnan(key))
