"""What a package records of each feature's distribution in training, and the distance of other traffic from that."""

import math
import zlib
from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct

from rankstream.features.columns.sorting import count_below, place_in
from rankstream.features.columns.types import Floats
from rankstream.features.kernels import Doubles, Out, kernel

SCORE = "(score)"
"""The name under which the scores stand among the features."""
THRESHOLD = 0.15
"""The distance past which a feature has drifted. deploy/alerts.yml has the same."""
LEAST_REQUESTS = 100

_BINS, _LEAST_CATEGORY_SHARE, _MARGIN = 10, 0.02, 1e-6
_MOST_RARE = 2_000


class Distribution(Struct, frozen=True, omit_defaults=True, dict=True):
    """The shares of one feature's values in some bins. The last bin holds the missing values.

    A number is in the first bin whose edge it does not pass. A common category has a bin of its own, whose edge is its
    hash. The `rare` ones share the bin after those, and all others the next. A text
    counts as its number of tokens, and a vector as its length.
    """

    edges: Annotated[tuple[float, ...], Meta(max_length=100)]
    shares: tuple[float, ...]
    is_categorical: bool = False
    varies_with_time: bool = False
    """Whether it moved during training, as an hour or an age does. Only its missing share is then compared."""
    rare: Annotated[tuple[int, ...], Meta(max_length=_MOST_RARE)] = ()
    """The hashes of some categories that are too rare for a bin each, so that new ones can be told from them."""

    def __post_init__(self) -> None:
        if len(self.shares) != len(self.edges) + bool(self.rare) + 2:
            raise ValueError("a distribution needs two more shares than edges")

    @staticmethod
    def of(values: Floats, weights: Floats, is_categorical: bool) -> "Distribution":
        """The distribution of some values, which `as_numbers` has given."""
        present, edges = np.isfinite(values), np.empty(0)
        if is_categorical:
            hashes, codes = np.unique(values[present], return_inverse=True)
            edges = hashes[np.bincount(codes, weights[present]) >= _LEAST_CATEGORY_SHARE * weights.sum()]
        elif present.any():
            levels = np.linspace(0, 1, _BINS + 1)
            found = np.unique(np.quantile(values[present], levels, weights=weights[present], method="inverted_cdf"))
            margins = _MARGIN * np.maximum(np.abs(found), 1e-30)  # So that rounding moves no value across an edge.
            with np.errstate(over="ignore"):
                edges = np.unique(np.nan_to_num([found[0] - margins[0], *(found + margins)]))
        blank = Distribution(tuple(edges.tolist()), (0.0,) * (len(edges) + 2), is_categorical)
        shares = blank.count(values, weights) / weights.sum()
        whole = Distribution(blank.edges, tuple(shares.round(5).tolist()), is_categorical)
        return whole._with_rare(values, weights) if is_categorical else whole

    def _with_rare(self, values: Floats, weights: Floats) -> "Distribution":
        """The rare categories are the earlier half's, and the later half shows how often a new one usually comes."""
        is_other = np.isfinite(values) & ~np.isin(values, self.edges)
        is_later = weights.cumsum() > weights.sum() / 2
        hashes, counts = np.unique(values[is_other & ~is_later], return_counts=True)
        rare, later = np.sort(hashes[np.argsort(-counts, kind="stable")[:_MOST_RARE]]), is_other & is_later
        if not (len(rare) and later.any()):
            return self
        *common, other, missing = self.shares
        known = round(other * float(np.average(np.isin(values[later], rare), weights=weights[later])), 5)
        shares = (*common, known, round(other - known, 5), missing)
        return Distribution(self.edges, shares, is_categorical=True, rare=tuple(map(int, rare)))

    def count(self, values: Floats, weights: Floats) -> Floats:
        """The sum of the weights in each bin."""
        assert len(values) == len(weights)
        counts = np.zeros(len(self.shares))
        _count(np.ascontiguousarray(values, np.float64), weights, *self._edges_and_rare, self.is_categorical, counts)
        return counts

    @cached_property
    def _edges_and_rare(self) -> tuple[Floats, Floats]:
        return np.array(self.edges, np.float64), np.sort(np.array(self.rare, np.float64))

    def distance(self, counts: Floats, requests: int, trained_requests: int) -> float:
        """The share of the values that are in other bins than in training, beyond what chance would move.

        This is the total variation distance, less its mean for two samples of these sizes from one distribution.
        """
        spread = math.sqrt(2 / math.pi * (1 / requests + 1 / trained_requests))
        excesses = []
        for trained, seen in zip(self.shares, (counts / counts.sum()).tolist(), strict=True):
            pooled = (trained * trained_requests + seen * requests) / (trained_requests + requests)
            excesses.append(abs(seen - trained) - spread * math.sqrt(abs(pooled * (1 - pooled))))
        return max(0.0, excesses[-1], 0.0 if self.varies_with_time else sum(excesses) / 2)


@kernel
def _count(
    values: Doubles, weights: Doubles, edges: Doubles, rare: Doubles, is_categorical: bool, counts: Out[Doubles]
) -> None:
    missing_bin, other_bin, rare_bin = len(counts) - 1, len(counts) - 2, len(counts) - 3
    for row, value in enumerate(values):
        place = count_below(edges, value)
        if not np.isfinite(value):
            place = missing_bin
        elif is_categorical and place_in(edges, value) == len(edges):
            is_rare = place_in(rare, value) < len(rare)
            place = rare_bin if is_rare else other_bin
        counts[place] += weights[row]


class Distributions(Struct, frozen=True):
    """The distributions of a package's features and scores, over a sample of the requests that it was trained on."""

    requests: Annotated[int, Meta(ge=1)]
    features: dict[str, Distribution]


def as_numbers(values: Sequence[Any]) -> Floats:
    """A feature's values as the numbers that are binned, with NaN where one is missing."""
    return np.array(list(map(_as_number, values)), np.float64)


def _as_number(value: Any) -> float:
    if value is None or isinstance(value, int | float):
        return math.nan if value is None else value
    if isinstance(value, str):
        return zlib.crc32(value.encode(errors="surrogatepass"))
    if not len(value) or isinstance(value[0], str):
        return len(value) or math.nan
    return round(float(np.linalg.norm(np.array(value, np.float64))), 3)
