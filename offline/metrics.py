"""Ranking quality."""

from typing import NamedTuple

import numpy as np

from rankstream.features.datatypes import Array, Floats


class Mean(NamedTuple):
    value: float | None
    counted: int
    left_out: int


def ndcg(gains: Floats, scores: Floats, groups: Array, k: int = 10) -> Mean:
    """The mean over requests of DCG@k over the best possible DCG@k. Ties keep their order.

    DCG is the sum of gain / log2(1 + rank). A request with no positive gain is left out and counted.

    >>> ndcg(np.array([0, 1, 0, 0]), np.array([2, 1, 2, 1]), np.array([7, 7, 8, 8]))
    Mean(value=0.6309297535714575, counted=1, left_out=1)
    """
    gains = np.maximum(gains, 0)
    _, owner, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    ranks = np.arange(len(owner)) - (sizes.cumsum() - sizes).repeat(sizes)
    discounts = (ranks < k) / np.log2(ranks + 2)

    def dcg(keys: Floats) -> Array:
        order = np.lexsort((-keys, owner))
        return np.bincount(owner[order], gains[order] * discounts, len(sizes))

    actual, best = dcg(scores), dcg(gains)
    ratios = actual[best > 0] / best[best > 0]
    return Mean(float(ratios.mean()) if len(ratios) else None, len(ratios), len(sizes) - len(ratios))
