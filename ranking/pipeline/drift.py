"""The sampling of scored batches into the bins that their package recorded in training."""

import time
from collections.abc import Iterator

import msgspec
import numpy as np

from rankstream.features.columns.layouts import Codes, Numbers
from rankstream.features.columns.types import Floats, Scope
from rankstream.models.packages.distributions import SCORE, as_numbers
from rankstream.ranking.pipeline.batch import Batch

_SHARE_OF_TIME = 0.01
_FIRST_S = 0.2
"""The time that a new process may spend at once, so that a worker has a distance soon after its start."""
_LONGEST_GAP_S = 0.5


class Histograms(msgspec.Struct, array_like=True, gc=False):
    """The bins of each feature over some requests, in which each request weighs 1."""

    package_id: str
    requests: int
    counts: dict[str, list[float]]


def binned_values(batch: Batch) -> Iterator[tuple[str, Floats, Floats]]:
    """The name of each feature and of the score, with its values as `as_numbers` gives them, and their weights."""
    features, frame = batch.features, batch.features.frame
    sizes = np.array(frame.counts)
    weights = {Scope.SHARED: (sizes > 0).astype(float), Scope(0): np.array([np.count_nonzero(sizes)], float)}
    by_action = (1 / np.maximum(sizes, 1)).repeat(sizes)
    for name in features.names:
        column = features.column(name)
        if isinstance(column, Codes):
            values = column.vocabulary.mapped(as_numbers)[column.codes]
        else:
            values = column.values if isinstance(column, Numbers) else as_numbers(column.objects())
        yield name, values, weights.get(features.scope(name), by_action)
    yield SCORE, batch.scores, by_action


class DriftSampler:
    """The sampler of one process. It takes batches for as long as that costs a hundredth of the time of ranking."""

    def __init__(self) -> None:
        self._credit_s, self._last_s = _FIRST_S, 0.0
        self._batch: Batch | None = None
        self._taken: list[Histograms] = []

    def offer(self, batch: Batch) -> None:
        """Keep a batch for `observe`. Its columns hold only until the caches change."""
        self._batch = batch

    def observe(self, ranking_s: float) -> None:
        """Count the batch that was offered last, if it is in the sample. Call it once its answers are on their way."""
        batch, self._batch = self._batch, None
        started_s = time.perf_counter()
        self._credit_s = min(_FIRST_S, self._credit_s + ranking_s * _SHARE_OF_TIME)
        is_due = self._credit_s >= 0 or started_s - self._last_s >= _LONGEST_GAP_S
        histograms = _histograms(batch) if batch and is_due else None
        if histograms:
            self._taken.append(histograms)
            self._last_s = time.perf_counter()
            self._credit_s = max(-_FIRST_S, self._credit_s - (self._last_s - started_s))

    def take(self) -> list[Histograms]:
        """What has been counted since the last call."""
        taken, self._taken = self._taken, []
        return taken


def _histograms(batch: Batch) -> Histograms | None:
    """A batch's bins, if it has scores and its package recorded distributions."""
    package = batch.bound.parameters.package
    recorded = package.manifest.distributions if package else None
    if batch.cause or not (package and recorded and batch.features.frame.size):
        return None
    counts = {
        name: recorded.features[name].count(values, weights).tolist()
        for name, values, weights in binned_values(batch)
        if name in recorded.features
    }
    return Histograms(package.id, sum(map(bool, batch.features.frame.counts)), counts)
