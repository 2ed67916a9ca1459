"""Confidence sequences for an experiment: intervals that hold at all looks together, however many there are.

The width is that of a normal mixture (Robbins 1970; Howard, Ramdas, McAuliffe and Sekhon 2021), over several scales so
that it suits an experiment of any size. The variance is at least that which the assignment of the units would have if
the arms were alike. A further term allows for its skew, as with rare events or large orders in a small arm.
"""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import gammaln, logsumexp

from rankstream.features.columns.types import Array, Floats, Index
from rankstream.offline.intervals import LEVEL, Estimate

_SCALES = 10.0 ** np.arange(1, 9)
"""The numbers of requests around which the parts of the mixture are tightest."""
_ROUNDING = 1e-10
"""The share of a sum that rounding may have changed."""
_SPLIT_PRIOR = 100
"""The weight of the prior on a split, in units."""


class Observations(NamedTuple):
    """The requests of one variant and of the control. Each array has an item for each request."""

    units: Array
    phases: Index
    """The number of each request's phase."""
    is_variant: Array
    rewards: Floats


def boundary(requests: int) -> float:
    """The standard errors that a sum over so many requests may stray, and is unlikely ever to pass."""
    weights = requests / (requests + _SCALES)

    def excess(square: float) -> float:
        evidence = logsumexp(0.5 * np.log1p(-weights) + 0.5 * square * weights) - math.log(len(_SCALES))
        return float(evidence + math.log(1 - LEVEL))

    return math.sqrt(brentq(excess, 0, 1_000))


def mean_sequence(units: Array, rewards: Floats, is_in_arm: Array) -> Estimate:
    """The mean reward of one arm's requests. Its units are taken to vary at least as much as those of all arms."""
    _, owners = np.unique(units, return_inverse=True)
    requests, mean = int(is_in_arm.sum()), float(rewards[is_in_arm].mean())
    unit_count = len(np.unique(owners[is_in_arm]))
    own = (np.bincount(owners, (rewards - mean) * is_in_arm) ** 2).sum()
    usual = (np.bincount(owners, rewards - rewards.mean()) ** 2).mean() * unit_count
    margin = boundary(requests) * math.sqrt(max(own, usual)) / requests
    return Estimate(mean, mean - margin, mean + margin, unit_count)


def difference_sequence(observed: Observations, shares: Floats) -> Estimate | None:
    """The variant's mean reward less the control's, compared within each phase and pooled over those that have both.

    `shares` has each phase's chance that a unit of the two arms is the variant's. The estimate's `units` are those of
    the smaller arm.
    """
    phase_count = len(shares)
    counts = np.bincount(2 * observed.phases + observed.is_variant, minlength=2 * phase_count).reshape(-1, 2)
    is_compared = (counts.min(axis=1) > 0)[observed.phases]
    if not is_compared.any():
        return None
    phases, is_variant = observed.phases[is_compared], observed.is_variant[is_compared]
    rewards = observed.rewards[is_compared]
    _, owners = np.unique(observed.units[is_compared], return_inverse=True)
    totals = np.bincount(2 * phases + is_variant, rewards, 2 * phase_count).reshape(-1, 2)
    sizes = np.maximum(counts.sum(axis=1), 1)

    # With these weights on the requests, each phase's difference counts by its precision.
    weights = is_variant - (counts[:, 1] / sizes)[phases]
    scale = float((weights**2).sum())
    within_phases = rewards - (totals.sum(axis=1) / sizes)[phases]
    value = float(weights @ within_phases) / scale
    within_arms = rewards - (totals / np.maximum(counts, 1))[phases, is_variant.astype(int)]
    observed_variance = (np.bincount(owners, weights * within_arms) ** 2).sum()
    variance, upward_skew, downward_skew = _assignment_moments(owners, shares[phases], within_phases)

    z = boundary(len(rewards))
    rounding = _ROUNDING * float(np.abs(rewards).sum())
    margin = z * math.sqrt(max(variance, observed_variance)) + rounding
    # Bernstein's term. A sum that can jump upwards by chance makes the lower end less sure.
    low, high = -margin - upward_skew * z**2 / 6, margin + downward_skew * z**2 / 6
    fewest_units = min(len(np.unique(owners[is_variant])), len(np.unique(owners[~is_variant])))
    return Estimate(value, value + low / scale, value + high / scale, fewest_units)


def _assignment_moments(owners: Index, shares: Floats, residuals: Floats) -> tuple[float, float, float]:
    """The variance of the weighted sum over all assignments, and its third moment's two parts over that variance.

    A unit has one bucket, and is the variant's in each phase whose share is above that. So a ramp moves it only once.
    """
    expected = np.bincount(owners, shares * residuals)
    second = third = np.zeros(len(expected))
    edges = np.unique([0, *np.unique(shares), 1])
    for start, end in pairwise(edges.tolist()):
        deviations = np.bincount(owners, residuals * (shares >= end)) - expected
        second, third = second + (end - start) * deviations**2, third + (end - start) * deviations**3
    variance = float(second.sum())
    if not variance:
        return 0.0, 0.0, 0.0
    return variance, float(third[third > 0].sum()) / variance, -float(third[third < 0].sum()) / variance


def split_p_value(counts: Floats, shares: Floats) -> float:
    """A p-value for the arms' numbers of units against their shares, which holds at any number of looks.

    It is one over the Bayes factor of a Dirichlet prior around the shares (Lindon and Malek 2022).
    """
    shares = np.maximum(shares / shares.sum(), 1e-9)
    prior = _SPLIT_PRIOR * shares
    gain = (gammaln(prior + counts) - gammaln(prior)).sum() - gammaln(prior.sum() + counts.sum()) + gammaln(prior.sum())
    if (counts[shares <= 1e-9] > 0).any():
        return 0.0
    return math.exp(min(0, counts @ np.log(shares) - gain))
