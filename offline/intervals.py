"""Bootstrap intervals that resample whole units, such as users, since one user's requests are alike."""

from collections.abc import Callable
from typing import Literal

import msgspec
import numpy as np

from rankstream.features.columns.types import Array, Floats

LEVEL = 0.95
LEAST_UNITS = 30
"""The fewest units for a verdict. With fewer, an interval is too narrow."""
_RESAMPLES = 2_000
_MOST_UNITS = 2_000
"""More units are pooled into this many, which keeps them independent and bounds the work."""


Verdict = Literal["better", "worse", "no clear difference", "too little data"]


class Estimate(msgspec.Struct, frozen=True):
    """A value with its 95% interval, and the number of units that it rests on."""

    value: float
    low: float
    high: float
    units: int

    def __format__(self, form: str) -> str:
        return f"{self.value:{form}} [{self.low:{form}}, {self.high:{form}}]"


def verdict_of(difference: Estimate, sign: int = 1) -> Verdict:
    """The verdict on a difference. `sign` is -1 where less is better."""
    worst, best = sorted((sign * difference.low, sign * difference.high))
    if difference.units < LEAST_UNITS:
        return "too little data"
    return "better" if worst > 0 else "worse" if best < 0 else "no clear difference"


def bootstrap(units: Array, columns: Floats, statistic: Callable[..., Floats]) -> Estimate:
    """An estimate of `statistic`, which gets the total of each column for all resamples at once. The seed is fixed."""
    distinct, owner = np.unique(units, return_inverse=True)
    size = min(len(distinct), _MOST_UNITS)
    totals = np.array([np.bincount(owner % size, column, size) for column in columns], float)
    generator = np.random.default_rng(0)
    resampled = [totals[:, generator.integers(size, size=(100, size))].sum(axis=2) for _ in range(_RESAMPLES // 100)]
    with np.errstate(all="ignore"):
        values = statistic(*np.concatenate(resampled, axis=1))
    low, high = np.nanquantile(values, [(1 - LEVEL) / 2, (1 + LEVEL) / 2])
    value = float(statistic(*totals.sum(axis=1)))
    margin = _margin_for_rare_events(totals, statistic, value)
    return Estimate(value, float(low - margin), float(high + margin), len(distinct))


def _margin_for_rare_events(totals: Floats, statistic: Callable[..., Floats], value: float) -> float:
    """What an interval widens by if few units have an event, since no resample has one that the sample lacks.

    It is one and a half times the most that a unit moves the estimate. So a verdict takes six losses and no gain, as in
    an exact sign test.
    """
    if np.count_nonzero(totals, axis=1).min() >= LEAST_UNITS:
        return 0.0
    with np.errstate(all="ignore"):
        shifts = np.nan_to_num(statistic(*(totals.sum(axis=1, keepdims=True) - totals)) - value, posinf=0, neginf=0)
    return 1.5 * float(np.abs(shifts).max())


def mean_interval(values: Floats, units: Array) -> Estimate | None:
    """An estimate of the mean without the NaNs, or `None` if nothing else is there."""
    known = ~np.isnan(values)
    if not known.any():
        return None
    return bootstrap(units[known], np.array([values[known], np.ones(known.sum())]), np.divide)
