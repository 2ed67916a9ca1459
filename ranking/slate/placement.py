"""The kernel that fills a slate one position at a time, under pins, caps, diversity, slots and exploration."""

import numpy as np

from rankstream.features.columns.types import Array
from rankstream.features.kernels import (
    DoubleMatrix,
    Doubles,
    FlagMatrix,
    IntegerMatrix,
    Integers,
    Out,
    kernel,
    subroutine,
    summing_subroutine,
)

DIVERSIFIED = 200
"""The number of entries at the top that count for likeness, which bounds its cost."""


@kernel
def fill(
    utility: DoubleMatrix, layers: Integers, allowed: FlagMatrix, has_slots: bool, pins: IntegerMatrix,
    cap_codes: IntegerMatrix, caps: IntegerMatrix,
    set_codes: Integers, set_bounds: IntegerMatrix, vectors: DoubleMatrix, edges: Integers, odds: Doubles,
    epsilon: float, temperature: float, draws: Doubles, forced: Integers,
    entries: Out[IntegerMatrix], chances: Out[Doubles],
) -> int:  # fmt: skip
    """Fill `entries` with the actions and their positions, and return how many there are.

    `layers` and `allowed` have an item for each slot. `pins` holds positions and actions, in order. A row of `caps` is
    a count, how many entries it looks back, and whether it relaxes. `odds` has the weight of each row of `set_bounds`,
    and then of each part of `vectors` between two `edges`. With `forced` actions, it only finds their chances.
    With neither those nor `draws`, the `chances` mean nothing.
    """
    size, taken, next_pin = utility.shape[1], 0, 0
    is_free, candidates, values = np.ones(size, np.bool_), np.empty(size, np.int64), np.empty(size)
    counts, likeness = np.zeros(cap_codes.shape, np.int64), np.zeros((len(odds), size))
    scale = _range_of(utility) if len(odds) else 0.0
    for pin in range(len(pins)):
        is_free[pins[pin, 1]] = False
    for position in range(len(layers) if has_slots else size):
        if taken == len(chances):
            break
        scores, count = utility[layers[position] if has_slots else 0], 0
        is_pinned = next_pin < len(pins) and pins[next_pin, 0] == position
        for relaxed in range(0 if is_pinned else 2):
            for action in range(0 if count else size):
                fits = (
                    is_free[action] & (scores[action] == scores[action]) & (not has_slots or allowed[position, action])
                )
                for cap in range(len(caps)):
                    fits &= (counts[cap, action] < caps[cap, 0]) | (relaxed & caps[cap, 2] == 1)
                candidates[count], count = action, count + fits
        # A ranking that is too short to reach a pin's position ends with it.
        if is_pinned or (not count and not has_slots and next_pin < len(pins)):
            candidates[0], count, next_pin = pins[next_pin, 1], 1, next_pin + 1
        if not count and has_slots:
            continue
        for at in range(count):
            values[at] = scores[candidates[at]]
        for part in range(len(odds)):
            for at in range(count):
                values[at] -= odds[part] * scale * likeness[part, candidates[at]]
        chosen = _best(values[:count])
        if count and (len(draws) or len(forced)):
            chosen = _choose(values[:count], chosen, epsilon, temperature, draws[taken] if len(draws) else -1.0)
        if len(forced):
            chosen = -1
            for at in range(count):
                chosen = at if candidates[at] == forced[taken] else chosen
        if chosen < 0:
            break
        action = candidates[chosen]
        entries[0, taken], entries[1, taken], chances[taken], is_free[action] = action, position, values[chosen], False
        taken += 1
        for cap in range(len(caps)):
            _count_like(cap_codes[cap], action, 1, counts[cap])
            if taken > caps[cap, 1]:
                _count_like(cap_codes[cap], entries[0, taken - 1 - caps[cap, 1]], -1, counts[cap])
        for part in range(len(odds) if taken <= DIVERSIFIED else 0):
            vector = part - len(set_bounds)
            if vector < 0:
                _raise_by_overlap(set_codes, set_bounds[part], action, likeness[part])
            else:
                _raise_by_cosine(vectors, edges[vector], edges[vector + 1], action, likeness[part])
    return taken


@subroutine
def _range_of(utility: Array) -> float:
    least, most = np.inf, -np.inf
    for value in utility.flat:
        least, most = value if value < least else least, value if value > most else most
    return most - least if most > least else 1.0


@subroutine
def _best(values: Array) -> int:
    """The first of the highest values, or -1 if there is no value."""
    best, highest = -1, -np.inf
    for at in range(len(values)):
        if values[at] > highest or best < 0:
            best, highest = at, values[at]
    return best


@subroutine
def _choose(values: Array, best: int, epsilon: float, temperature: float, draw: float) -> int:
    """Replace the values with their chances, and return the one that is drawn, or with no draw the `best`."""
    highest, total = values[best], 0.0
    for at in range(len(values)):
        values[at] = np.exp((values[at] - highest) / temperature) if temperature else epsilon / len(values)
        total += values[at]
    for at in range(len(values) if temperature else 0):
        values[at] /= total
    if not temperature:
        values[best] = min(1.0, values[best] + (1 - epsilon))
    running = 0.0
    for at in range(len(values) if draw >= 0 else 0):
        running += values[at]
        if running >= draw:
            return at
    return best


@subroutine
def _count_like(codes: Array, action: int, change: int, counts: Array) -> None:
    code = codes[action]
    for other in range(len(codes) if code else 0):  # A missing value is like no other.
        counts[other] += change * (codes[other] == code)


@subroutine
def _raise_by_overlap(codes: Array, bounds: Array, action: int, likeness: Array) -> None:
    start, end = bounds[action], bounds[action + 1]
    for other in range(len(likeness) if end > start else 0):
        common = 0
        for at in range(bounds[other], bounds[other + 1]):
            low, high = start, end
            while high - low > 1:
                middle = (low + high) // 2
                low, high = (middle, high) if codes[middle] <= codes[at] else (low, middle)
            common += codes[low] == codes[at]
        if common:
            likeness[other] = max(likeness[other], common / (end - start + bounds[other + 1] - bounds[other] - common))


@summing_subroutine
def _raise_by_cosine(vectors: Array, start: int, end: int, action: int, likeness: Array) -> None:
    placed = vectors[action, start:end]
    for other in range(len(likeness)):
        vector, cosine = vectors[other, start:end], 0.0
        for at in range(len(placed)):
            cosine += vector[at] * placed[at]
        likeness[other] = max(likeness[other], cosine)
