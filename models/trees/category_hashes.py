"""The recovery of the categories that a CatBoost model has seen, from the hashes of their combinations.

A combination is some categories, each a 32-bit number, and then some splits, each 0 or 1. CatBoost hashes it with
`hash = FACTOR * (hash + FACTOR * part)`, modulo 2**64, which is a weighted sum of the parts. A tree builds a
combination by adding one feature to another combination. So all parts but one are from a known list, and only the
right choice of those leaves a remainder that fits 32 bits.
"""

from collections.abc import Sequence
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np

from rankstream.features.columns.types import Array

_FACTOR, _MODULUS, _EMPTY_SLOT = 0x4906BA494954CB65, 2**64, 2**64 - 1


class Counted(NamedTuple):
    """The combinations that one statistic has counted."""

    features: tuple[int, ...]
    split_count: int
    hashes: Array


def categories_in(statistics: Sequence[Counted]) -> dict[int, set[int]]:
    """The hashes of the categories of each feature that some statistics read."""
    fewest_splits_last = sorted(statistics, key=lambda counted: -counted.split_count)
    by_features = {counted.features: counted for counted in fewest_splits_last}

    @cache
    def rows_of(features: tuple[int, ...]) -> Array | None:
        """The categories that these features had together, with a column for each feature."""
        if not features:
            return np.empty((1, 0), np.int64)
        if features not in by_features:
            return None
        for added in range(len(features)):
            others = rows_of(features[:added] + features[added + 1 :])
            if others is not None:
                return _with_added_feature(by_features[features], others, added)
        return None

    categories: dict[int, set[int]] = {}
    for features in sorted(by_features, key=len):
        for column, feature in enumerate(features):
            rows = None if feature in categories else rows_of(features)
            if rows is not None:
                categories[feature] = set(rows[:, column].tolist())
    return categories


def _with_added_feature(counted: Counted, others: Array, added: int) -> Array:
    """A statistic's rows of categories, given those of all its features but the one at the position `added`."""
    part_count = len(counted.features) + counted.split_count
    # Every weight is divided by that of the added feature, whose category is then the remainder itself.
    weights = np.array([pow(_FACTOR, added - part, _MODULUS) for part in range(part_count)], np.uint64)
    category_weights, split_weights = np.split(weights, [len(counted.features)])
    divisor = np.uint64(pow(_FACTOR, added - part_count - 1, _MODULUS))
    totals = counted.hashes[counted.hashes != _EMPTY_SLOT] * divisor

    sums = others.view(np.uint64) @ np.delete(category_weights, added)
    order = sums.argsort()
    sums, others = sums[order], others[order]
    rows = []
    for splits in product((0, 1), repeat=counted.split_count):
        of_categories = totals - np.array(splits, np.uint64) @ split_weights
        nearest = sums.searchsorted(of_categories + np.uint64(2**31), side="right") - 1
        remainders = (of_categories - sums[nearest]).view(np.int64)
        fits = remainders == remainders.astype(np.int32)
        rows.append(np.insert(others[nearest[fits]], added, remainders[fits], axis=1))
    return np.unique(np.concatenate(rows), axis=0)
