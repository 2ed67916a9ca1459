"""The distance of a worker's latest traffic from what each package was trained on."""

import time
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from rankstream.features.columns.types import Floats
from rankstream.models.packages.distributions import LEAST_REQUESTS
from rankstream.models.packages.manifest import Manifest
from rankstream.ranking.pipeline.drift import Histograms

_PARTS, _PART_REQUESTS = 10, 100
_OLDEST_S = 6 * 3600
_MOST_PACKAGES = 100


@dataclass
class _Part:
    """The sums of about a hundred requests, with all the features' bins in one array."""

    sizes: dict[str, int]
    counts: Floats
    requests: int = 0
    started: float = field(default_factory=time.monotonic)


class DriftWindow:
    """The last thousand sampled requests of each package, or those of the last six hours if they are fewer."""

    def __init__(self) -> None:
        self._parts: dict[str, deque[_Part]] = defaultdict(lambda: deque(maxlen=_PARTS))

    def add(self, histograms: Histograms) -> None:
        """Add a sampled batch."""
        parts, counts = self._parts[histograms.package_id], histograms.counts
        joined = np.array([count for bins in counts.values() for count in bins])
        if not parts or parts[-1].requests >= _PART_REQUESTS:
            parts.append(_Part({name: len(bins) for name, bins in counts.items()}, np.zeros(len(joined))))
        parts[-1].counts += joined
        parts[-1].requests += histograms.requests
        if len(self._parts) > _MOST_PACKAGES:
            del self._parts[min(self._parts, key=lambda package_id: self._parts[package_id][-1].started)]

    def distances(self, manifests: Mapping[str, Manifest]) -> Iterator[tuple[Manifest, str, str, float]]:
        """A manifest, its package's id, a feature and its distance, for each package that has had enough requests."""
        for package_id, manifest in manifests.items():
            parts = [part for part in self._parts.get(package_id, ()) if time.monotonic() - part.started < _OLDEST_S]
            recorded = manifest.distributions
            if recorded and (requests := sum(p.requests for p in parts)) >= LEAST_REQUESTS:
                sums, start = np.sum([part.counts for part in parts], axis=0), 0
                for name, size in parts[0].sizes.items():
                    distance = recorded.features[name].distance(sums[start : start + size], requests, recorded.requests)
                    yield manifest, package_id, name, distance
                    start += size
