"""The learning of which actions are visited with each action.

Two actions of one history count for less the further apart they are, and for less backwards than forwards. Popular
actions are damped. An action also gets some of its neighbours' neighbours, which helps those that have few events.
"""

from typing import Any

import numpy as np
from scipy import sparse

from rankstream.features.kernels import Doubles, Integers, Out, kernel
from rankstream.offline.materialize.learnt_rows import LearntRows, ranked_lists
from rankstream.offline.materialize.observations import Observations

_NEIGHBOURS, _NEAR_NEIGHBOURS = 100, 50
"""How many neighbours an action keeps, and how many of those lead on to others."""
_DISTANCE_POWER, _BACKWARD_WEIGHT, _INDIRECT_WEIGHT = 0.7, 0.5, 1.5
_ANCHOR_DAMPING, _NEIGHBOUR_DAMPING = 0.5, 0.2
_ROWS_A_STEP = 4_096


def learn_co_visits(table: object, events: Observations) -> LearntRows:
    """Each action's neighbours, the closest first."""
    direct = _best_of_rows(_damped(_pair_weights(events)), _NEIGHBOURS)
    near = _best_of_rows(direct, _NEAR_NEIGHBOURS)
    shares = sparse.diags_array(1 / np.maximum(near.sum(axis=1), 1e-12)) @ near
    parts = []
    for start in range(0, direct.shape[0], _ROWS_A_STEP):
        rows = slice(start, start + _ROWS_A_STEP)
        whole = direct[rows] + _INDIRECT_WEIGHT * (near[rows] @ shares)
        parts.append(_best_of_rows(whole, _NEIGHBOURS, first_row=start))
    return ranked_lists(sparse.vstack(parts, format="csr"))


def _pair_weights(events: Observations) -> Any:
    size = len(events.words)
    weights = events.distances.astype(float) ** -_DISTANCE_POWER * (events.contexts != events.paired_actions)
    forward = sparse.csr_array((weights, (events.contexts, events.paired_actions)), shape=(size, size))
    return forward + _BACKWARD_WEIGHT * forward.T


def _damped(weights: Any) -> Any:
    totals = weights.sum(axis=1) + 1
    return sparse.diags_array(totals**-_ANCHOR_DAMPING) @ weights @ sparse.diags_array(totals**-_NEIGHBOUR_DAMPING)


def _best_of_rows(matrix: Any, count: int, first_row: int = 0) -> Any:
    """A matrix with only the greatest entries of each row, and none that pairs an action with itself."""
    matrix = sparse.csr_array(matrix)
    values = matrix.data.astype(np.float64)
    _keep_best(matrix.indptr.astype(np.int64), matrix.indices.astype(np.int64), count, first_row, values)
    best = sparse.csr_array((values, matrix.indices.copy(), matrix.indptr.copy()), shape=matrix.shape)
    best.eliminate_zeros()
    return best


@kernel
def _keep_best(bounds: Integers, columns: Integers, count: int, first_row: int, values: Out[Doubles]) -> None:
    for row in range(len(bounds) - 1):
        start, end = bounds[row], bounds[row + 1]
        for at in range(start, end):
            values[at] *= columns[at] != first_row + row
        if end - start > count:
            least = np.partition(values[start:end], end - start - count)[end - start - count]
            places_for_ties = count - np.sum(values[start:end] > least)
            for at in range(start, end):
                places_for_ties -= values[at] == least
                values[at] *= values[at] > least or (values[at] == least and places_for_ties >= 0)
