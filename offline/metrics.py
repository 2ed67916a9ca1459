"""Ranking quality, request by request."""

from typing import NamedTuple

import numpy as np
from scipy.special import gammaln

from rankstream.features.columns.types import Array, Floats, Index

CALIBRATION_BINS = 20
_EDGES = 1 / (1 + np.exp(-np.linspace(-6.3, 4.5, CALIBRATION_BINS - 1)))
"""Evenly spaced in log-odds, since most click rates are small."""


class Rankings:
    """Each request's actions, best score first. A metric is the mean over all the orders of actions that tie.

    A metric has a value for each request, in the order of `groups`. That is NaN where the request
    cannot tell a good order from a bad one: nothing in it has a gain, or it has only one action. An action whose
    score is NaN is not in the ranking at all. With `whole_catalogue`, any other action
    could have been ranked, so one action is enough.

    >>> Rankings(np.array([0, 1, 0, 0]), np.array([2, 1, 2, 1]), np.array([7, 7, 8, 8])).ndcg(10)
    array([0.63092975,        nan])
    """

    def __init__(self, gains: Floats, scores: Floats, groups: Array, whole_catalogue: bool = False) -> None:
        _, owner, self._sizes = np.unique(groups, return_inverse=True, return_counts=True)
        self.order: Index = np.lexsort((-scores, owner))
        self.owner: Index = owner[self.order]
        self._starts = self._sizes.cumsum() - self._sizes
        self.ranks: Index = np.arange(len(owner)) - self._starts[self.owner]
        """The rank of each action in `order`, from 0."""
        self._gains, self._scores = gains[self.order], scores[self.order]
        self._is_ranked = ~np.isnan(self._scores)
        self._can_tell = (self._sizes > 1) | whole_catalogue
        self._hits = self._gains > 0
        self._positives = self._sum(self._hits)
        is_first = (self.ranks == 0) | (self._scores != np.roll(self._scores, 1))
        self._tie = is_first.cumsum() - 1
        self._tie_start = is_first.nonzero()[0][self._tie]
        self._tie_size = self._in_tie(np.ones(len(owner)))
        self._tie_rank = np.arange(len(owner)) - self._tie_start

    def ndcg(self, k: int) -> Floats:
        """DCG@k over the best possible DCG@k. DCG is the sum of gain / log2(1 + rank).

        Where some gains are negative, both are measured from the DCG that those alone would give on top.
        """
        discounts = (self.ranks < k) / np.log2(self.ranks + 2)
        best, worst = (self._gains[np.lexsort((sign * self._gains, self.owner))] for sign in (-1, 1))
        expected, floor = self._in_tie(self._gains) / self._tie_size, np.minimum(worst, 0)
        return self._ratio((expected * self._is_ranked - floor) * discounts, self._sum((best - floor) * discounts))

    def dcg(self, k: int) -> Floats:
        """The sum of gain / log2(1 + rank) over the top k, in the units of the gains."""
        discounts = (self.ranks < k) * self._is_ranked / np.log2(self.ranks + 2)
        return self._ratio(self._in_tie(self._gains) / self._tie_size * discounts, self._sum(self._gains != 0) > 0)

    def average_precision(self) -> Floats:
        """The mean, over the rewarded actions, of the share of rewarded ones at their rank or above."""
        tied = self._in_tie(self._hits)
        above = self._above_tie(self._hits) + self._tie_rank * (tied - 1) / np.maximum(self._tie_size - 1, 1)
        return self._ratio(tied / self._tie_size * (above + 1) / (self.ranks + 1) * self._is_ranked, self._positives)

    def reciprocal_rank(self) -> Floats:
        """One over the rank of the first rewarded action."""
        return self._ratio(self._first_hit_chances() / (self.ranks + 1), self._positives > 0)

    def hit_rate(self, k: int) -> Floats:
        """Whether a rewarded action is in the top k."""
        return self._ratio(self._first_hit_chances() * (self.ranks < k), self._positives > 0)

    def _first_hit_chances(self) -> Floats:
        """For each place, the chance that the first rewarded action is there."""
        tied = self._in_tie(self._hits)
        # Of the ways to place a tie's rewarded actions, those that put the first one here.
        ways = _log_choose(self._tie_size - self._tie_rank - 1, tied - 1) - _log_choose(self._tie_size, tied)
        return np.asarray(np.exp(ways) * (self._above_tie(self._hits) == 0) * self._is_ranked)

    def auc(self) -> Floats:
        """The chance that the better of two actions has the higher score. A reward beats none, which beats a loss."""
        wins, pairs = np.zeros(len(self.owner)), np.zeros(len(self._sizes))
        for sign in (-1, 0):
            worse, better = np.sign(self._gains) == sign, np.sign(self._gains) > sign
            wins += worse * (self._above_tie(better) + self._in_tie(better) / 2)
            pairs += self._sum(worse) * self._sum(better)
        return self._ratio(wins, pairs)

    def log_loss(self) -> Floats:
        """The mean of -ln(the chance given to what happened), for scores that are chances of a reward."""
        chances = np.clip(np.where(self._hits, self._scores, 1 - self._scores), 1e-15, 1)
        return self._sum(-np.log(chances)) / self._sizes

    def calibration(self) -> Floats:
        """The number of actions, the sum of their scores and the number rewarded, with a column for each bin."""
        bins = _EDGES.searchsorted(self._scores)
        return np.array([np.bincount(bins, weights, CALIBRATION_BINS) for weights in (None, self._scores, self._hits)])

    def diversity(self, codes: Index, k: int) -> Floats:
        """The share of the pairs in the top k whose codes differ. Code 0, which is missing, is left out."""
        top = (self.ranks < k) & (codes[self.order] > 0)
        width = codes.max(initial=0) + 1
        cells, counts = np.unique((self.owner * width + codes[self.order])[top], return_counts=True)
        alike, sizes = np.bincount(cells // width, counts * (counts - 1), len(self._sizes)), self._sum(top)
        return 1 - alike / np.where(sizes > 1, sizes * (sizes - 1), np.nan)

    def _in_tie(self, values: Array) -> Floats:
        """For each action, the sum over those of its request that have its score."""
        return np.asarray(np.bincount(self._tie, values)[self._tie], np.float64)

    def _above_tie(self, values: Array) -> Array:
        """The same, over those that have a higher score."""
        before = values.cumsum() - values
        return before[self._tie_start] - before[self._starts][self.owner]  # type: ignore[no-any-return]

    def _sum(self, values: Array) -> Floats:
        return np.bincount(self.owner, values, len(self._sizes)).astype(np.float64)

    def _ratio(self, terms: Array, totals: Array) -> Floats:
        return self._sum(terms) / np.where((totals > 0) & self._can_tell, totals, np.nan)


def _log_choose(size: Floats, count: Floats) -> Floats:
    ways = gammaln(size + 1) - gammaln(np.maximum(count, 0) + 1) - gammaln(np.maximum(size - count, 0) + 1)
    return np.where((count >= 0) & (count <= size), ways, -np.inf)


class Mean(NamedTuple):
    """The mean of a metric, with the numbers of requests that count and that do not."""

    value: float | None
    counted: int
    left_out: int


def mean_of(values: Floats) -> Mean:
    """The mean of a metric's values. Requests that have none are left out, and counted."""
    known = values[~np.isnan(values)]
    return Mean(float(known.mean(dtype=float)) if len(known) else None, len(known), len(values) - len(known))


def ndcg(gains: Floats, scores: Floats, groups: Array, k: int = 10) -> Mean:
    """The mean NDCG@k of some requests."""
    return mean_of(Rankings(gains, scores, groups).ndcg(k))


def calibration_error(bins: Floats) -> float:
    """The gap between the mean score and the rewarded share, averaged over the bins by their sizes."""
    return float(np.abs(bins[1] - bins[2]).sum() / bins[0].sum())


def evenness(exposures: Array) -> float:
    """One minus the Gini coefficient: 1 if all items reach the top equally often, near 0 if one item alone does."""
    ranks = np.arange(len(exposures), 0, -1)
    return float(((2 * ranks - 1) * np.sort(exposures)).sum() / (len(exposures) * exposures.sum()))
