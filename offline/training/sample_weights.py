"""The weights and the labels that a model is fitted to, after the example's own weight, its age and position bias."""

from collections.abc import Sequence

import numpy as np

from rankstream.features.graph.durations import parse_duration
from rankstream.models.backends.backend import Labelled
from rankstream.offline.data.files import DataError
from rankstream.offline.materialize.dataset import Dataset
from rankstream.offline.materialize.materializer import Materializer

_LEAST_CHANCE = 0.05
"""No reward counts more than twenty times, which trades a little bias for much less noise."""
_LEAST_WEIGHT = 1e-6


def weighted_rows(
    dataset: Dataset, materializer: Materializer, position_bias: Sequence[float], loss_kind: str
) -> Labelled:
    """The rows of a dataset, with weights whose mean is 1, or with none if all count alike.

    A reward is divided by the chance that its position was looked at, so its mean is that of the first position. A
    binary loss cannot take such a label, so there the rewarded row gets that much more weight. A loss of the
    order alone ignores a label's size, so there the whole request does.
    """
    weights, labels = dataset.weights, dataset.labels
    half_life = materializer.hyperparameters.sample_weights.half_life
    if half_life:
        if not materializer.log.timed:
            raise DataError("sample_weights.half_life needs examples with a timestamp")
        weights = weights * np.exp2((dataset.clocks - dataset.clocks.max()) / parse_duration(half_life))
    weights = weights[dataset.groups]
    if not weights.any():
        raise DataError("every example's weight is 0")
    if position_bias and loss_kind != "classes":
        chances = np.maximum(np.take(position_bias, dataset.positions - 1, mode="clip"), _LEAST_CHANCE)
        if loss_kind == "binary":
            weights = np.where(labels > 0, weights / chances, weights)
        else:
            labels = labels / chances
        if loss_kind == "order":
            before, after = (np.bincount(dataset.groups, np.abs(values)) for values in (dataset.labels, labels))
            weights = weights * np.divide(after, before, np.ones(len(before)), where=before > 0)[dataset.groups]
    is_even = weights.min() == weights.max()
    return Labelled(
        dataset.inputs, labels, dataset.groups, None if is_even else np.maximum(weights / weights.mean(), _LEAST_WEIGHT)
    )
