"""The page of a running stack: its traffic, workers, packages and experiments."""

import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec.structs import replace

from rankstream.features.errors import RankstreamError, Unavailable
from rankstream.models.packages.manifest import Manifest
from rankstream.ranking.clock import unix_ms
from rankstream.ranking.messages.states import DesiredState, Variant
from rankstream.stream.deployment.heartbeats import Serving
from rankstream.stream.stores.stores import Stores
from rankstream.stream.telemetry.live import worst_reports
from rankstream.stream.telemetry.traffic import Cause, Traffic, kept_traffic
from rankstream.stream.tools.status import Published, Status, StatusReader
from rankstream.ui.package_index import PackageIndex

_LISTED = 30


class Release(NamedTuple):
    """One package, with what the workers say of it."""

    id: str
    algorithm: str
    version: str
    published_ms: int | None
    """The first time that it was, as far as the topic still has its events. Restoring it changes nothing."""
    manifest: Manifest | None = None
    workers: int = 0
    refusals: dict[str, list[str]] = {}  # noqa: RUF012
    """The workers, by their reason."""


class Figure(NamedTuple):
    """A figure as it was last known."""

    value: Any
    time_ms: int


class Live:
    """A reader of a running stack's status, for the page."""

    def __init__(self, reader: StatusReader, stores: Stores, packages: PackageIndex) -> None:
        self._reader, self._stores, self._packages = reader, stores, packages
        self.package_ids: list[str] = []
        """The packages of the last reading, with the published ones first."""
        self.drift: dict[str, dict[str, float]] = {}
        """The largest distance that a worker has for each feature, by package."""
        self._known: dict[str, Figure] = {}
        self._lock = threading.Lock()

    def read(self) -> dict[str, Any]:
        """The page's data now. What cannot be read keeps its last value, with the time of that."""
        with self._lock:
            # The heartbeats are read first, and then the reader may wait long for Kafka.
            now_ms = unix_ms()
            status = self._reader.read()
            if status.trouble:
                status = replace(status, lag={})  # Only the heartbeats name the workers' group.
            else:
                self._known["traffic"] = Figure(self._traffic(status), now_ms)
                self.drift = _largest_drift(status)
            if status.lag:
                self._known["lag"] = Figure(sum(status.lag.values()), now_ms)
            if status.published or not status.kafka_trouble:
                self._known["published"] = Figure(status.published, now_ms)
            if status.kafka_trouble and "published" in self._known:
                status = replace(status, published=self._known["published"].value)
            return self._described(status) | {"known": dict(self._known), "now_ms": now_ms}

    def _traffic(self, status: Status) -> Traffic:
        kept = {}
        with suppress(Unavailable):
            kept = kept_traffic(self._stores.serving)
        running = {worker.worker: worker.traffic for worker in status.workers}
        return Traffic.total(running.values(), (traffic for name, traffic in kept.items() if name not in running))

    def _described(self, status: Status) -> dict[str, Any]:
        releases = list(self._releases(status))
        published = (entry.parameters for entry in status.published)
        self.package_ids = list(dict.fromkeys([*published, *(release.id for release in releases if release.manifest)]))
        views = worst_reports(view for worker in status.workers for view in worker.live)
        on_trial = {
            variant.parameters
            for entry in status.published
            if entry.experiment
            for variant in entry.experiment.variants
        }
        live = {"views": views, "drift": self.drift, "causes": _latest_causes(status)}
        return {"status": status, "releases": releases, "on_trial": on_trial} | live

    def _releases(self, status: Status) -> Iterator[Release]:
        """Those in use, and then the others, the latest first."""
        serving = [(worker.worker, entry) for worker in status.workers for entry in worker.serving]
        for release in self._named(status)[:_LISTED]:
            manifest, refusals = None, defaultdict(list)
            with suppress(RankstreamError):
                manifest = self._packages.manifest(release.id)
            for worker, entry in serving:
                for refusal in entry.refusals:
                    if refusal.parameters == release.id != entry.parameters:
                        refusals[refusal.reason].append(worker)
            workers = sum(entry.parameters == release.id and not entry.is_standby for _, entry in serving)
            yield release._replace(manifest=manifest, workers=workers, refusals=dict(refusals))

    def _named(self, status: Status) -> list[Release]:
        found: dict[str, Release] = {}
        for time_ms, state in self._reader.history:
            for package in reversed(state.previous):
                found.setdefault(package, Release(package, state.algorithm, state.version, None))
            entries: list[DesiredState | Variant] = [*state.variants, state]
            for entry in entries:
                if entry.parameters:
                    found.setdefault(
                        entry.parameters, Release(entry.parameters, entry.algorithm, entry.version, time_ms)
                    )
        # A topic that was emptied has no events, while Redis or a worker may still know a package.
        known: list[Published | Serving] = [
            *status.published,
            *(e for worker in status.workers for e in worker.serving),
        ]
        for held in known:
            if held.parameters:
                found.setdefault(held.parameters, Release(held.parameters, held.algorithm, held.version, None))
        current = {held.parameters for held in known}
        return sorted(found.values(), key=lambda release: release.id in current)[::-1]


def _latest_causes(status: Status) -> list[Cause]:
    """The latest of all workers for each reason that requests were degraded or refused."""
    causes = sorted((cause for worker in status.workers for cause in worker.causes), key=lambda cause: cause.time_ms)
    return list({cause.problem.code: cause for cause in causes}.values())


def _largest_drift(status: Status) -> dict[str, dict[str, float]]:
    largest: dict[str, dict[str, float]] = {}
    for package, distances in (pair for worker in status.workers for pair in worker.drift.items()):
        known = largest.setdefault(package, {})
        known |= {name: max(distance, known.get(name, 0)) for name, distance in distances.items()}
    return largest
