"""Ranking quality, request by request."""

from typing import NamedTuple

import numpy as np

from rankstream.features.datatypes import Array, Floats, Index

CALIBRATION_BINS = 20
_EDGES = 1 / (1 + np.exp(-np.linspace(-6.3, 4.5, CALIBRATION_BINS - 1)))
"""Evenly spaced in log-odds, since most click rates are small."""


class Rankings:
    """Each request's actions, best score first. Ties keep their order.

    A metric has a value for each request, in the order of `groups`. That is NaN where the request
    cannot tell a good order from a bad one: it has no positive gain, or only one action.

    >>> Rankings(np.array([0, 1, 0, 0]), np.array([2, 1, 2, 1]), np.array([7, 7, 8, 8])).ndcg(10)
    array([0.63092975,        nan])
    """

    def __init__(self, gains: Floats, scores: Floats, groups: Array) -> None:
        _, owner, self._sizes = np.unique(groups, return_inverse=True, return_counts=True)
        self.order: Index = np.lexsort((-scores, owner))
        self.owner: Index = owner[self.order]
        self._starts = self._sizes.cumsum() - self._sizes
        self.ranks: Index = np.arange(len(owner)) - self._starts[self.owner]
        """From 0."""
        self._gains, self._scores = np.maximum(gains, 0)[self.order], scores[self.order]
        self._hits = self._gains > 0
        self._positives = self._sum(self._hits)

    def ndcg(self, k: int) -> Floats:
        """DCG@k over the best possible DCG@k. DCG is the sum of gain / log2(1 + rank)."""
        discounts = (self.ranks < k) / np.log2(self.ranks + 2)
        best = self._gains[np.lexsort((-self._gains, self.owner))]
        return self._ratio(self._gains * discounts, self._sum(best * discounts))

    def average_precision(self) -> Floats:
        """The mean, over the rewarded actions, of the share of rewarded ones at their rank or above."""
        return self._ratio(self._hits * self._hits_so_far() / (self.ranks + 1), self._positives)

    def reciprocal_rank(self) -> Floats:
        """One over the rank of the first rewarded action."""
        return self._ratio((self._hits & (self._hits_so_far() == 1)) / (self.ranks + 1), self._positives > 0)

    def auc(self) -> Floats:
        """The chance that a rewarded action scores above an unrewarded one of its request. A tie counts half."""
        run = np.cumsum((self.ranks == 0) | (self._scores != np.roll(self._scores, 1))) - 1
        midranks = (np.bincount(run, self.ranks) / np.bincount(run))[run] if len(run) else self.ranks
        below = self._sizes[self.owner] - midranks - (self._positives[self.owner] + 1) / 2
        return self._ratio(self._hits * below, self._positives * (self._sizes - self._positives))

    def log_loss(self) -> Floats:
        """For scores that are chances of a reward: the mean of -ln(the chance given to what happened)."""
        chances = np.clip(np.where(self._hits, self._scores, 1 - self._scores), 1e-15, 1)
        return self._sum(-np.log(chances)) / self._sizes

    def calibration(self) -> Floats:
        """For each bin of scores, as columns: how many actions, the sum of their scores, how many were rewarded."""
        bins = _EDGES.searchsorted(self._scores)
        return np.array([np.bincount(bins, weights, CALIBRATION_BINS) for weights in (None, self._scores, self._hits)])

    def diversity(self, codes: Index, k: int) -> Floats:
        """The share of the pairs in the top k whose codes differ. Code 0, which is missing, is left out."""
        top = (self.ranks < k) & (codes[self.order] > 0)
        width = codes.max(initial=0) + 1
        cells, counts = np.unique((self.owner * width + codes[self.order])[top], return_counts=True)
        alike, sizes = np.bincount(cells // width, counts * (counts - 1), len(self._sizes)), self._sum(top)
        return 1 - alike / np.where(sizes > 1, sizes * (sizes - 1), np.nan)

    def _hits_so_far(self) -> Array:
        running = self._hits.cumsum()
        return running - (running - self._hits)[self._starts][self.owner]  # type: ignore[no-any-return]

    def _sum(self, values: Array) -> Floats:
        return np.bincount(self.owner, values, len(self._sizes)).astype(np.float64)

    def _ratio(self, terms: Array, totals: Array) -> Floats:
        return self._sum(terms) / np.where((totals > 0) & (self._sizes > 1), totals, np.nan)


class Mean(NamedTuple):
    value: float | None
    counted: int
    left_out: int


def mean_of(values: Floats) -> Mean:
    """Of a metric's values. Requests that have none are left out, and counted."""
    known = values[~np.isnan(values)]
    return Mean(float(known.mean(dtype=float)) if len(known) else None, len(known), len(values) - len(known))


def ndcg(gains: Floats, scores: Floats, groups: Array, k: int = 10) -> Mean:
    return mean_of(Rankings(gains, scores, groups).ndcg(k))


def calibration_error(bins: Floats) -> float:
    """The gap between the mean score and the rewarded share, averaged over the bins by their sizes."""
    return float(np.abs(bins[1] - bins[2]).sum() / bins[0].sum())


def evenness(exposures: Array) -> float:
    """One minus the Gini coefficient: 1 if all items reach the top equally often, near 0 if one item alone does."""
    ranks = np.arange(len(exposures), 0, -1)
    return float(((2 * ranks - 1) * np.sort(exposures)).sum() / (len(exposures) * exposures.sum()))
