"""Rewrites a CatBoost model so that it takes only floats, and gives exactly the same scores.

Handing CatBoost a batch's categories as strings takes nearly as long as its trees do. But where no split
combines features, each categorical split's result follows from one category. So the results are worked out
once for each category, by asking the original model, and reach the same trees as float columns.
"""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import numpy as np

from rankstream.features.columns.types import Array


class FlatColumn(msgspec.Struct, frozen=True, array_like=True):
    """Counts how many of some splits hold. They are one statistic's borders, so the count tells which."""

    feature: str
    splits: tuple[tuple[int, int], ...]
    """Each as a tree and a depth at which the original model has it."""


def flatten(exported: bytes) -> tuple[bytes, tuple[FlatColumn, ...]] | None:
    """From and to CatBoost's JSON. `None` for a model that cannot be rewritten, or need not be."""
    model = msgspec.json.decode(exported)
    info, trees = model["features_info"], model.get("oblivious_trees")
    categorical = info.get("categorical_features") or []
    statistics = info.get("ctrs") or []
    if not (trees and categorical) or any(len(statistic["elements"]) > 1 for statistic in statistics):
        return None

    # CatBoost numbers all splits: the floats' borders, then the one-hot values, then the statistics' borders.
    floats = info.get("float_features") or []
    names = {feature["feature_index"]: feature["feature_id"] for feature in categorical}
    sources = [(feature["feature_index"], 1) for feature in categorical for _ in feature.get("values") or ()]
    sources += [(s["elements"][0]["cat_feature_index"], len(s["borders"])) for s in statistics]
    places: dict[int, list[tuple[int, int]]] = {}
    for tree, content in enumerate(trees):
        for depth, split in enumerate(content["splits"] or ()):
            places.setdefault(split["split_index"], []).append((tree, depth))
    number = next_number = sum(len(feature["borders"] or ()) for feature in floats)
    groups = []
    for feature, size in sources:
        groups.append((feature, [places[index] for index in range(number, number + size) if index in places]))
        number += size

    columns = []
    for feature, used in sorted((group for group in groups if group[1]), key=lambda group: group[0]):
        borders = [rank + 0.5 for rank in range(len(used))]
        for border, occurrences in zip(borders, used, strict=True):
            for tree, depth in occurrences:
                split = {"split_type": "FloatFeature", "float_feature_index": len(floats), "border": border}
                trees[tree]["splits"][depth] = split | {"split_index": next_number}
            next_number += 1
        floats.append({"borders": borders, "has_nans": False, "nan_value_treatment": "AsIs"})
        columns.append(FlatColumn(names[feature], tuple(occurrences[0] for occurrences in used)))
    for position, feature in enumerate(floats):
        feature |= {"feature_index": position, "flat_feature_index": position, "feature_id": ""}
    flat = {"features_info": {"float_features": floats}, "oblivious_trees": trees, "model_info": {}}
    return msgspec.json.encode(flat | {"scale_and_bias": model["scale_and_bias"]}), tuple(columns)


class CategoryColumns:
    """One categorical feature's flat columns, for any categories, seen in training or not."""

    def __init__(self, columns: Sequence[FlatColumn], leaves_of: Callable[[Array], Any]) -> None:
        """`leaves_of` gives the original model's leaf in each tree for each category."""
        self.width = len(columns)
        self._leaves_of = leaves_of
        self._splits = [np.array(column.splits).T for column in columns]

    def __call__(self, categories: Array) -> Array:
        counts = np.empty((len(categories), self.width), np.float32)
        for start in range(0, len(categories) if self.width else 0, 1000):
            leaves = self._leaves_of(categories[start : start + 1000])
            for position, (trees, depths) in enumerate(self._splits):
                counts[start : start + 1000, position] = ((leaves[:, trees] >> depths) & 1).sum(axis=1)
        return counts
