"""Finds features that tell a model nothing, or too much."""

from collections.abc import Iterator

import numpy as np

from rankstream.features.columns import Vocabulary
from rankstream.features.datatypes import Array, Floats
from rankstream.features.encoder import MISSING_CATEGORY, Encoder, ModelInput
from rankstream.offline.compute.dataset import Dataset
from rankstream.offline.metrics import Rankings

LEAK_AUC, LEAKS = 0.97, "does it leak the outcome?"
_LEAST_REQUESTS = 30
_SAMPLE_ROWS = 50_000


def diagnose(dataset: Dataset, encoder: Encoder) -> Iterator[str]:
    """Warnings. Features that are always missing or 0 were named when the dataset was built."""
    inputs = dataset.inputs
    numbers = zip(encoder.numerical, inputs.numbers.T, strict=False)
    constant = [name for name, values in numbers if values.min() == values.max() != 0]
    for name, values in zip(encoder.categorical, inputs.categories.T, strict=True):
        if values[0] != MISSING_CATEGORY and (values == values[0]).all():
            constant.append(name)
    if constant:
        yield f"the same in every example: {', '.join(constant)}"

    stride = -(-len(dataset.labels) // _SAMPLE_ROWS)
    rows = (dataset.groups % stride == 0).nonzero()[0]
    labels, groups, sample = dataset.labels[rows], dataset.groups[rows], inputs.take(rows)
    if len(rows) < 2 * len(np.unique(groups)):
        groups = np.arange(len(rows)) // 100  # With one action a request, there is nothing to compare it with.
    for name, scores in _as_scores(sample, encoder, labels, groups):
        aucs = Rankings(labels, scores, groups).auc()
        aucs = aucs[~np.isnan(aucs)]
        if len(aucs) >= _LEAST_REQUESTS and (auc := max(aucs.mean(), 1 - aucs.mean())) >= LEAK_AUC:
            yield f"{name} alone tells the rewarded actions apart (AUC {auc:.3f}): {LEAKS}"


def _as_scores(inputs: ModelInput, encoder: Encoder, labels: Floats, groups: Array) -> Iterator[tuple[str, Floats]]:
    for name, values in zip(encoder.numerical, inputs.numbers.T, strict=False):
        missing = np.isnan(values)
        yield f"feature {name!r}", np.where(missing, values[~missing].mean() if not missing.all() else 0, values)
        if missing.any():
            yield f"the absence of feature {name!r}", missing.astype(float)
    # A category scores its mean label in the other half of the requests.
    half = np.unique(groups, return_inverse=True)[1] % 2
    for name, words in zip(encoder.categorical, inputs.categories.T, strict=True):
        codes = 2 * Vocabulary().encode(words).codes
        counts, sums = (np.bincount(codes + half, weights, codes.max(initial=0) + 2) for weights in (None, labels))
        yield f"feature {name!r}", ((sums + labels.mean()) / (counts + 1))[codes + 1 - half]
